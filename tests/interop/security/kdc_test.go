//go:build interop

package security

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/loopback"
)

// A kdc is MIT Kerberos on loopback, for the realm KMIRROR.TEST.
type kdc struct {
	t         *testing.T
	dir, conf string
}

func startKDC(t *testing.T) *kdc {
	addrs, err := loopback.FreeAddrs(1)
	must(t, err)
	k := &kdc{t: t, dir: t.TempDir()}
	k.conf = filepath.Join(k.dir, "krb5.conf")
	must(t, os.WriteFile(k.conf, fmt.Appendf(nil, `[libdefaults]
 default_realm = KMIRROR.TEST
 dns_lookup_kdc = false
 dns_lookup_realm = false
 dns_canonicalize_hostname = false
 dns_uri_lookup = false
 rdns = false
 udp_preference_limit = 1
[realms]
 KMIRROR.TEST = {
  kdc = %[1]s
  kdc_listen = %[1]s
  kdc_tcp_listen = %[1]s
  database_name = %[2]s/principal
  key_stash_file = %[2]s/stash
 }
[logging]
 default = FILE:%[2]s/log
`, addrs[0], k.dir), 0o600))
	k.run("kdb5_util", "create", "-s", "-P", "master")
	server := k.command("krb5kdc", "-n")
	loopback.DieWithParent(server)
	must(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() }) // The test's context has killed it.
	brokertest.Eventually(t, func() error {
		conn, err := net.Dial("tcp", addrs[0])
		if err == nil {
			conn.Close()
		}
		return err
	})
	return k
}

func (k *kdc) command(name string, args ...string) *exec.Cmd {
	if _, err := exec.LookPath(name); err != nil {
		name = "/usr/sbin/" + name // Where Debian's krb5-kdc and krb5-admin-server put it.
	}
	cmd := exec.CommandContext(k.t.Context(), name, args...)
	cmd.Env = append(os.Environ(), "KRB5_CONFIG="+k.conf, "KRB5_KDC_PROFILE="+k.conf, "KRB5RCACHEDIR="+k.dir)
	return cmd
}

func (k *kdc) run(name string, args ...string) {
	k.t.Helper()
	if out, err := k.command(name, args...).CombinedOutput(); err != nil {
		k.t.Fatalf("%s: %v\n%s", name, err, out)
	}
}

func (k *kdc) keytab(principal string) string {
	return filepath.Join(k.dir, strings.ReplaceAll(principal, "/", "-")+".keytab")
}

// login adds a principal that must pre-authenticate, and returns a sasl.jaas.config with its keytab.
func (k *kdc) login(principal string) string {
	keytab := k.keytab(principal)
	k.run("kadmin.local", "addprinc", "-randkey", "+requires_preauth", principal)
	k.run("kadmin.local", "ktadd", "-k", keytab, principal)
	return fmt.Sprintf(`com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true `+
		`keyTab=%q principal="%s@KMIRROR.TEST";`, keytab, principal)
}
