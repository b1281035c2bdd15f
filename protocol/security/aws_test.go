package security

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kmirror/kmirror/internal/securitytest"
)

func awsSettings(options string) settings {
	return settings{
		"security.protocol": "SASL_SSL", "sasl.mechanism": awsName,
		"sasl.jaas.config": "software.amazon.msk.auth.iam.IAMLoginModule required " + options + ";",
	}
}

// signers logs in twice, and returns the keys that signed.
func signers(t *testing.T, given settings) (string, error) {
	c, err := NewClient(given, securitytest.DialLoopback)
	var keys []string
	for i := 0; i < 2 && err == nil; i++ {
		var message []byte
		var signed map[string]string
		if _, message, err = c.mechanism.Authenticate(t.Context(), "127.0.0.1:1"); err == nil {
			err = json.Unmarshal(message, &signed)
		}
		keys = append(keys, strings.Split(signed["x-amz-credential"], "/")[0])
	}
	return strings.Join(keys, " "), err
}

func TestAWSKeysComeFromTheSDKsChain(t *testing.T) {
	const role = "arn:aws:iam::111111111111:role/dr"
	const profiles = "[profile keys]\naws_access_key_id=AKIAPROFILE\naws_secret_access_key=s3cret\n" +
		"[profile role]\nrole_arn=" + role + "\nsource_profile=keys\n[profile process]\ncredential_process=echo s3cret\n"
	for name, tc := range map[string]struct {
		options           string
		webIdentity       bool
		life              time.Duration
		needs, keys, call string
	}{
		"variables": {needs: "[default]", keys: "AKIAENV AKIAENV"},
		"a profile": {options: "awsProfileName=keys", needs: "[profile:keys]", keys: "AKIAPROFILE AKIAPROFILE"},
		"a profile's role": {
			options: "awsProfileName=role", life: time.Hour,
			needs: "[profile:role]", keys: "ASIA1 ASIA1", call: "AssumeRole " + role + " AKIAPROFILE",
		},
		"a role": {
			options: `awsRoleArn="` + role + `" awsRoleExternalId=x awsStsRegion=us-west-2`, life: time.Hour,
			needs: "[" + role + "]", keys: "ASIA1 ASIA1", call: "AssumeRole " + role + " AKIAENV x",
		},
		"a role whose keys are about to expire, with keys of the mirror's": {
			options: `awsRoleArn="` + role + `" awsRoleAccessKeyId=AKIAOWN awsRoleSecretAccessKey=s3cret`, life: time.Minute,
			needs: "[" + role + "]", keys: "ASIA1 ASIA2", call: "AssumeRole " + role + " AKIAOWN; AssumeRole " + role + " AKIAOWN",
		},
		"a web identity whose keys are about to expire": {
			webIdentity: true, life: time.Minute, needs: "[default]", keys: "ASIA1 ASIA2",
			call: "AssumeRoleWithWebIdentity " + role + " jwt; AssumeRoleWithWebIdentity " + role + " jwt",
		},
		"a profile that does not exist": {options: "awsProfileName=none", needs: "[profile:none]", keys: "error: none"},
		"a process that prints a secret": {
			options: "awsProfileName=process", needs: "[profile:process]", keys: "error: credential_process failed",
		},
		"a region that is a host": {options: `awsStsRegion="x.test/"`, needs: "[default]", keys: "error: awsStsRegion"},
	} {
		t.Run(name, func(t *testing.T) {
			sts := securitytest.StartSTS(t, tc.life)
			t.Setenv("AWS_CONFIG_FILE", securitytest.WriteFile(t, "config", []byte(profiles)))
			if tc.webIdentity {
				t.Setenv("AWS_WEB_IDENTITY_TOKEN_FILE", securitytest.WriteFile(t, "token", []byte("jwt")))
				t.Setenv("AWS_ROLE_ARN", role)
			} else {
				t.Setenv("AWS_ACCESS_KEY_ID", "AKIAENV")
				t.Setenv("AWS_SECRET_ACCESS_KEY", "s3cret")
			}
			given := awsSettings(tc.options)
			keys, err := signers(t, given)
			if want, fails := strings.CutPrefix(tc.keys, "error: "); fails {
				wantError(t, err, want)
			} else if err != nil || keys != tc.keys {
				t.Errorf("signed by %s, %v; want %s", keys, err, tc.keys)
			}
			if needs := fmt.Sprint(AWSIdentities(given)); needs != tc.needs || sts.Calls() != tc.call {
				t.Errorf("it needs %s and called %q; want %s and %q", needs, sts.Calls(), tc.needs, tc.call)
			}
		})
	}
}

func TestTheToolsAWSKeysAreTakenOnlyIfTheFileNamesNoOthers(t *testing.T) {
	securitytest.StartSTS(t, time.Hour)
	t.Setenv("AWS_ACCESS_KEY_ID", "ASIATOOL")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "s3cret")
	t.Setenv("AWS_SESSION_TOKEN", "s3cret")
	plain, _ := Inline(awsSettings(""))
	wantError(t, CheckLasting(plain), "these AWS keys are temporary")
	withRole, _ := Inline(awsSettings(`awsRoleArn="arn:x"`))
	if err := CheckLasting(withRole); err != nil || withRole["sasl.username"] != "" {
		t.Errorf("with a role: %v, and the key %q", err, withRole["sasl.username"])
	}
}
