//go:build interop

package apps

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
)

func TestPythonAndJavaScriptClients(t *testing.T) {
	const pip = "python3 -m pip install --quiet --disable-pip-version-check --only-binary :all: "
	for name, tc := range map[string]struct{ install, run, want string }{
		"confluent-kafka": {pip + "confluent-kafka==2.16.2 --target", "python3 testdata/confluent_app.py", "committed\ncommitted\n"},
		"kafka-python":    {pip + "kafka-python==3.0.13 --target", "python3 testdata/kafka_python_app.py", "committed\n"},
		"KafkaJS": {
			"npm install --silent --ignore-scripts --no-audit --no-fund kafkajs@2.2.4 --prefix", "node testdata/kafkajs_app.js", "committed\n",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			dir := t.TempDir()
			run := func(command, last string) string {
				words := append(strings.Fields(command), last)
				cmd := exec.CommandContext(s.ctx, words[0], words[1:]...)
				cmd.Env = append(os.Environ(), "PYTHONPATH="+dir, "NODE_PATH="+filepath.Join(dir, "node_modules"))
				cmd.Stderr = t.Output()
				out, err := cmd.Output()
				s.must(err)
				return string(out)
			}
			run(tc.install, dir)
			if got := run(tc.run, strings.Join(s.Addrs(), ",")); got != tc.want {
				t.Errorf("it read %q, want %q", got, tc.want)
			}
			offsets, err := kadm.NewClient(s.client).FetchOffsets(s.ctx, "g")
			if got, _ := offsets.Lookup("t", 0); err != nil || got.At < 3 {
				t.Errorf("the group is at %d, %v; want it past the record at offset 2", got.At, err)
			}
		})
	}
}
