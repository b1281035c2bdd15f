package security

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/credentials/processcreds"
	"github.com/aws/aws-sdk-go-v2/credentials/stscreds"
	"github.com/aws/aws-sdk-go-v2/service/sts"
	"github.com/aws/smithy-go/logging"
	"github.com/twmb/franz-go/pkg/sasl"
	msk "github.com/twmb/franz-go/pkg/sasl/aws"

	"github.com/kmirror/kmirror/protocol"
	"github.com/kmirror/kmirror/protocol/props"
)

const (
	// awsRenewal is the life that temporary keys have left when they are replaced.
	awsRenewal = 5 * time.Minute
	// awsCallTimeout bounds one call for keys.
	awsCallTimeout = 30 * time.Second
)

// An awsLogin is what the settings and JAAS options of aws-msk-iam-auth say. With no keys, it goes by the SDK's credential chain.
type awsLogin struct {
	keys                              aws.Credentials
	profile                           string
	role, session, externalID, region string
}

func awsLoginOf(settings loginSettings, l login) awsLogin {
	return awsLogin{
		keys: aws.Credentials{
			AccessKeyID:     cmp.Or(settings.Username, l.options["username"], l.options["awsRoleAccessKeyId"]),
			SecretAccessKey: cmp.Or(settings.Password, l.options["password"], l.options["awsRoleSecretAccessKey"]),
			SessionToken:    cmp.Or(settings.AWSSessionToken, l.options["awsRoleSessionToken"]),
		},
		profile: l.options["awsProfileName"], role: l.options["awsRoleArn"], externalID: l.options["awsRoleExternalId"],
		session: cmp.Or(l.options["awsRoleSessionName"], "kmirror"), region: l.options["awsStsRegion"],
	}
}

// awsLoginIn reports false for settings of another mechanism, or that NewClient refuses.
func awsLoginIn(settings map[string]string) (awsLogin, bool) {
	if !strings.EqualFold(strings.TrimSpace(settings["sasl.mechanism"]), awsName) {
		return awsLogin{}, false
	}
	parsed := props.Decode[loginSettings](props.NewSchema(ClientDefs()).Values(settings))
	l, err := parseJAAS(parsed.JAAS)
	return awsLoginOf(parsed, l), err == nil
}

// AWSIdentities lists what a client with these settings would use of the AWS identity of the machine that it runs on:
// "default" or "profile:NAME" for where its keys come from, and the ARN of a role that it assumes with them.
func AWSIdentities(settings map[string]string) (identities []string) {
	switch l, isAWS := awsLoginIn(settings); {
	case !isAWS:
	case l.profile != "" && l.role != "":
		return []string{"profile:" + l.profile, l.role}
	case l.profile != "":
		return []string{"profile:" + l.profile}
	case l.role != "":
		return []string{l.role}
	case !l.keys.HasKeys():
		return []string{"default"}
	}
	return nil
}

// CheckLasting refuses settings that are to be stored, if their keys will expire.
func CheckLasting(settings map[string]string) error {
	if l, isAWS := awsLoginIn(settings); isAWS && (l.keys.SessionToken != "" || strings.HasPrefix(l.keys.AccessKeyID, "ASIA")) {
		return errors.New("these AWS keys are temporary, and the mirror would stop when they expire; name a role with the JAAS option " +
			"awsRoleArn, or give no keys, in the file or in the tool's AWS_ACCESS_KEY_ID, so that the brokers use their own")
	}
	return nil
}

// awsKeys gets keys from the SDK, and new ones before those expire.
type awsKeys struct {
	awsLogin
	dialer protocol.Dialer

	mu       contextMutex            // Guards provider.
	provider aws.CredentialsProvider // Nil until the SDK's files and variables have been read.
}

func newAWS(l awsLogin, dialer protocol.Dialer) (sasl.Mechanism, error) {
	switch {
	case (l.keys.AccessKeyID == "") != (l.keys.SecretAccessKey == ""):
		return nil, errors.New("AWS_MSK_IAM needs both sasl.username and sasl.password, or neither")
	case l.keys.HasKeys() && l.profile != "":
		return nil, errors.New("AWS_MSK_IAM is given both keys and the JAAS option awsProfileName; remove one")
	case l.role != "" && !strings.HasPrefix(l.role, "arn:"):
		return nil, errors.New("sasl.jaas.config: awsRoleArn must be an ARN, such as arn:aws:iam::123456789012:role/NAME")
	case !regexp.MustCompile(`^[a-z0-9-]*$`).MatchString(l.region):
		return nil, errors.New("sasl.jaas.config: awsStsRegion must be a region such as eu-west-1")
	}
	k := &awsKeys{awsLogin: l, dialer: dialer, mu: newContextMutex()}
	if l.keys.HasKeys() && l.role == "" {
		k.provider = credentials.StaticCredentialsProvider{Value: l.keys}
	}
	return msk.ManagedStreamingIAM(k.current), nil
}

func (k *awsKeys) current(ctx context.Context) (_ msk.Auth, err error) {
	if err := k.mu.lock(ctx); err != nil {
		return msk.Auth{}, err
	}
	defer k.mu.unlock()
	if k.provider == nil {
		if k.provider, err = k.load(ctx); err != nil {
			return msk.Auth{}, fmt.Errorf("read the AWS configuration: %w", err)
		}
	}
	keys, err := k.provider.Retrieve(ctx)
	if _, quotesOutput := errors.AsType[*processcreds.ProviderError](err); quotesOutput {
		err = errors.New("the profile's credential_process failed, or printed no keys")
	}
	if err != nil {
		return msk.Auth{}, fmt.Errorf("get AWS keys: %w", err)
	}
	return msk.Auth{AccessKey: keys.AccessKeyID, SecretKey: keys.SecretAccessKey, SessionToken: keys.SessionToken, UserAgent: "kmirror"}, nil
}

func (k *awsKeys) load(ctx context.Context) (aws.CredentialsProvider, error) {
	client := awshttp.NewBuildableClient().WithTimeout(awsCallTimeout).WithTransportOptions(func(t *http.Transport) {
		t.DisableKeepAlives = true // Calls are minutes apart, and nothing would close the connection.
		if k.dialer != nil {
			t.DialContext = k.dialer
		}
	})
	renewEarly := func(o *aws.CredentialsCacheOptions) { o.ExpiryWindow = awsRenewal }
	options := []func(*config.LoadOptions) error{
		config.WithHTTPClient(client), config.WithLogger(logging.Nop{}), config.WithCredentialsCacheOptions(renewEarly),
		config.WithSharedConfigProfile(k.profile), config.WithRegion(k.region), config.WithDefaultRegion("aws-global"),
	}
	if k.keys.HasKeys() {
		options = append(options, config.WithCredentialsProvider(credentials.StaticCredentialsProvider{Value: k.keys}))
	}
	cfg, err := config.LoadDefaultConfig(ctx, options...)
	if err != nil || k.role == "" {
		return cfg.Credentials, err
	}
	return aws.NewCredentialsCache(stscreds.NewAssumeRoleProvider(sts.NewFromConfig(cfg), k.role, func(o *stscreds.AssumeRoleOptions) {
		o.RoleSessionName = k.session
		if k.externalID != "" {
			o.ExternalID = &k.externalID
		}
	}), renewEarly), nil
}
