package dumplog

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/kmirror/kmirror/protocol/batch"
	"github.com/kmirror/kmirror/storage"
	"github.com/kmirror/kmirror/storage/vfs"
)

const segment = "00000000000000000000.log"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// liveLog returns an open log, in a locked directory, of a transaction and its marker.
func liveLog(t *testing.T, topic string) (*storage.Log, string) {
	dir, err := storage.OpenDir(vfs.OS(), t.TempDir(), storage.DirOptions{})
	must(t, err)
	t.Cleanup(func() { must(t, dir.Close()) })
	l, err := dir.Open(storage.LogID{Topic: topic}, storage.Config{})
	must(t, err)
	for _, b := range []batch.Batch{
		batch.Build(batch.Producer{ID: 9, Transactional: true}, []batch.Record{
			{Timestamp: 1000, Key: []byte("k"), Value: []byte("two\nlines"), Headers: []batch.Header{{Key: "h", Value: []byte("v")}}},
			{Timestamp: 2000, Key: []byte{0xff, 0x1b}},
		}),
		batch.BuildMarker(batch.Marker{ProducerID: 9, CoordinatorEpoch: 4}, 3000),
	} {
		_, err := l.Append(b, 5, time.Now())
		must(t, err)
	}
	return l, dir.Path()
}

func run(t *testing.T, wantStatus int, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	decode := func(topic string, key, _ []byte) (string, bool) {
		return "state of " + string(key), topic == "__mirror_state"
	}
	if status := Run(t.Context(), args, &out, &errs, decode); status != wantStatus {
		t.Fatalf("status = %d, want %d\n%s%s", status, wantStatus, &out, &errs)
	}
	return out.String(), errs.String()
}

func holds(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("missing %q in:\n%s", part, text)
		}
	}
}

func TestPrintsALiveDirectory(t *testing.T) {
	l, dir := liveLog(t, "orders")
	must(t, l.AdvanceStart(1))
	out, _ := run(t, 0, "--records", dir)
	holds(t, out, "the log starts at offset 1", "batch offsets=0-1 records=2 epoch=5 position=0", "producer=9", "transactional",
		`  offset=0 time=1970-01-01T00:00:01.000Z deleted key="k" value="two\nlines" header="h":"v"`+"\n",
		`  offset=1 time=1970-01-01T00:00:02.000Z key="\xff\x1b" value=null`+"\n",
		"marker=ABORT coordinatorEpoch=4", "Total: files=1 batches=2 records=3 problems=0")
	if out, _ = run(t, 0, "--files", filepath.Join(dir, "orders-0", segment)); strings.Contains(out, "key=") {
		t.Errorf("records were printed unasked:\n%s", out)
	}
}

func TestJSONKeepsEveryByte(t *testing.T) {
	_, dir := liveLog(t, "orders")
	out, _ := run(t, 0, "--json", "--records", dir)
	var first struct {
		CRCValid bool
		Records  []struct{ Key, Value any }
	}
	lines := strings.Split(strings.TrimSpace(out), "\n")
	must(t, json.Unmarshal([]byte(lines[0]), &first))
	want := []struct{ Key, Value any }{{"k", "two\nlines"}, {map[string]any{"base64": "/xs="}, nil}}
	if diff := cmp.Diff(want, first.Records); diff != "" || !first.CRCValid || len(lines) != 2 {
		t.Errorf("records (-want +got):\n%s\nin\n%s", diff, out)
	}
}

func TestDecodesAnInternalTopicInASavedTail(t *testing.T) {
	l, dir := liveLog(t, "__mirror_state")
	_, err := l.Cut(0, time.Now())
	must(t, err)
	out, _ := run(t, 0, "--records", filepath.Join(dir, "truncated"))
	holds(t, out, "Z state of k\n", `Z "state of \xff\x1b"`)
}

func TestShowsOnlyWhatWasCutOfASavedSegment(t *testing.T) {
	l, dir := liveLog(t, "orders")
	_, err := l.Append(batch.Build(batch.NoProducer(), []batch.Record{{Value: make([]byte, 2<<20)}}), 5, time.Now())
	must(t, err)
	saved, err := l.Cut(2, time.Now()) // The tail is the larger side, so the whole file is saved.
	must(t, err)
	must(t, os.WriteFile(filepath.Join(saved, segment+".damaged"), []byte("torn"), 0o600))
	out, errs := run(t, 0, saved)
	holds(t, out, "marker=ABORT", "files=1 batches=2 records=2")
	holds(t, errs, segment+".damaged holds damaged bytes")
	out, _ = run(t, 0, filepath.Join(dir, "orders-0"))
	holds(t, out, "files=1 batches=1 records=2")
}

func TestReportsDamageAndGoesOn(t *testing.T) {
	_, dir := liveLog(t, "orders")
	path := filepath.Join(dir, "orders-0", segment)
	data, err := os.ReadFile(path)
	must(t, err)

	must(t, os.WriteFile(path, data[:len(data)-1], 0o600))
	_, errs := run(t, 0, path)
	holds(t, errs, "is being written")
	copied := filepath.Join(t.TempDir(), segment)
	must(t, os.WriteFile(copied, data[:len(data)-1], 0o600))
	_, errs = run(t, 1, copied)
	holds(t, errs, "incomplete record batch")

	data[batch.HeaderSize+8]++
	must(t, os.WriteFile(path, data, 0o600))
	out, errs := run(t, 1, path)
	holds(t, out, "CORRUPT", "marker=ABORT", "problems=1")
	holds(t, errs, path+" at byte 0", "checksum")
}

func TestMistakesAreNamed(t *testing.T) {
	_, dir := liveLog(t, "orders")
	for want, tc := range map[string]struct {
		status int
		args   []string
	}{
		"name a .log file": {2, nil},
		"--recods":         {2, []string{"--recods", dir}},
		"no such file":     {1, []string{filepath.Join(dir, "absent")}},
		"is not a segment": {1, []string{filepath.Join(dir, "kmirror.json")}},
		"holds no .log":    {0, []string{t.TempDir()}},
	} {
		_, errs := run(t, tc.status, tc.args...)
		holds(t, errs, want)
	}
	out, _ := run(t, 0, "--help")
	holds(t, out, "Usage:", "--records", "Exit status")
}
