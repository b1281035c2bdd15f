package mirror_test

import (
	"strings"
	"testing"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/internal/securitytest"
	"github.com/kmirror/kmirror/mirror/admin"
	"github.com/kmirror/kmirror/mirror/internal/rig"
)

func TestMirrorsUseTheBrokersAWSIdentityOnlyAsItsFileAllows(t *testing.T) {
	const role = "arn:aws:iam::111111111111:role/dr"
	sts := securitytest.StartSTS(t, time.Hour)
	t.Setenv("AWS_ACCESS_KEY_ID", "AKIABROKER")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "s3cret")
	source := rig.Start(t, rig.Options{})
	dr := rig.Start(t, rig.Options{
		Settings:  map[string]string{"password.encoder.secret": "long and random", "mirror.allowed.aws.identities": role},
		Configure: func(_ int32, cfg *broker.Config) { cfg.Dialer = securitytest.DialLoopback },
	})
	wantRefusal := func(options, want string) {
		t.Helper()
		_, err := dr.Admin.Create(t.Context(), "dr", map[string]string{
			"bootstrap.servers": source.Addr(1), "security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "AWS_MSK_IAM",
			"sasl.jaas.config": "software.amazon.msk.auth.iam.IAMLoginModule required " + options + ";",
		}, admin.CreateOptions{})
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("%s: got %v, want an error with %q", options, err, want)
		}
	}
	wantRefusal("", "mirror.allowed.aws.identities="+role+",default")
	wantRefusal(`awsRoleArn="arn:other"`, ",arn:other")
	wantRefusal(`awsRoleArn="`+role+`" awsProfileName=admin`, ",profile:admin")
	wantRefusal(`awsRoleArn="`+role+`" awsRoleAccessKeyId=ASIAX awsRoleSecretAccessKey=s3cret awsRoleSessionToken=s3cret`, "are temporary")
	if calls := sts.Calls(); calls != "" {
		t.Errorf("refused mirrors called %s", calls)
	}
	// This one gets its keys, and as far as the source, which is no MSK.
	wantRefusal(`awsRoleArn="`+role+`"`, "SASL")
	if calls := sts.Calls(); !strings.HasPrefix(calls, "AssumeRole "+role+" AKIABROKER") {
		t.Errorf("the allowed mirror called %q", calls)
	}
}
