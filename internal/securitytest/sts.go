package securitytest

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"
)

// An STS stands in, on loopback, for AWS's token service. It gives out the keys ASIA1, ASIA2 and so on.
type STS struct {
	mu    sync.Mutex
	calls []string
}

// StartSTS makes it the only AWS that the SDK can find until the test ends: the process then has no AWS variables or files of
// its own, no container credentials and no instance metadata. Keys last for life. Give the client DialLoopback too.
func StartSTS(t testing.TB, life time.Duration) *STS {
	s := &STS{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "<%[1]sResponse><%[1]sResult><Credentials><AccessKeyId>ASIA%d</AccessKeyId><SecretAccessKey>s3cret</SecretAccessKey>"+
			"<SessionToken>token</SessionToken><Expiration>%s</Expiration></Credentials></%[1]sResult></%[1]sResponse>",
			r.FormValue("Action"), s.note(r), time.Now().Add(life).UTC().Format(time.RFC3339))
	}))
	t.Cleanup(server.Close)
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_ENDPOINT_URL", server.URL)
	t.Setenv("AWS_ENDPOINT_URL_STS", server.URL) // The clients inside the credential chain go only by this one.
	t.Setenv("NO_PROXY", "*")
	t.Setenv("AWS_CONFIG_FILE", filepath.Join(t.TempDir(), "none"))
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", filepath.Join(t.TempDir(), "none"))
	t.Setenv("AWS_REGION", "eu-west-1")
	return s
}

func (s *STS) note(r *http.Request) (number int) {
	signer := strings.TrimPrefix(regexp.MustCompile(`Credential=\w+`).FindString(r.Header.Get("Authorization")), "Credential=")
	call := []string{r.FormValue("Action"), r.FormValue("RoleArn"), signer, r.FormValue("WebIdentityToken"), r.FormValue("ExternalId")}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, strings.Join(strings.Fields(strings.Join(call, " ")), " "))
	return len(s.calls)
}

// Calls lists each call's action, role, signing key or web identity token, and external id.
func (s *STS) Calls() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Join(s.calls, "; ")
}

// DialLoopback is a dialer that refuses any other address, without looking it up.
func DialLoopback(ctx context.Context, network, address string) (net.Conn, error) {
	if host, _, _ := net.SplitHostPort(address); !net.ParseIP(host).IsLoopback() {
		return nil, fmt.Errorf("a test may not call %s", address)
	}
	return new(net.Dialer).DialContext(ctx, network, address)
}
