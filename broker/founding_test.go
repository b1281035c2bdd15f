package broker_test

import (
	"errors"
	"maps"
	"strings"
	"testing"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/broker/brokertest"
	"github.com/kmirror/kmirror/internal/loopback"
	"github.com/kmirror/kmirror/storage/vfs"
)

func TestTheFirstNodeFormsNoSecondClusterWhileOthersCall(t *testing.T) {
	for name, tc := range map[string]struct {
		voters             bool // Whether the others vote.
		controllerListener bool
		want               string
	}{
		"voters, and the file from before it grew":  {true, false, "give it the controller listener"},
		"brokers, and the file from before it grew": {false, false, "give it the controller listener"},
		"brokers, and a file that names only it":    {false, true, "joins the cluster that exists"},
	} {
		t.Run(name, func(t *testing.T) {
			addrs, err := loopback.FreeAddrs(2)
			if err != nil {
				t.Fatal(err)
			}
			before := map[string]string{
				"listeners": "INSIDE://" + addrs[0], "inter.broker.listener.name": "INSIDE",
				"listener.security.protocol.map": "INSIDE:PLAINTEXT,PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
			}
			after := maps.Clone(before)
			after["listeners"] += ",CONTROLLER://" + addrs[1]
			after["controller.listener.names"] = "CONTROLLER"
			after["controller.quorum.election.timeout.ms"] = "200"
			f := start(t, brokertest.Options{Growable: true, Configure: func(id int32, cfg *broker.Config) {
				if id != 1 {
					cfg.Settings["controller.quorum.bootstrap.servers"] = addrs[1]
					return
				}
				clients := cfg.Listeners["PLAINTEXT"].Addr().String()
				_ = cfg.Listeners["CONTROLLER"].Close()
				delete(cfg.Listeners, "CONTROLLER")
				delete(cfg.Settings, "controller.quorum.voters")
				maps.Copy(cfg.Settings, after)
				cfg.Settings["listeners"] = "PLAINTEXT://" + clients + "," + after["listeners"]
			}})
			for range 2 {
				id, err := f.AddCandidate()
				f.must(err)
				if tc.voters {
					f.must(f.addVoter(id, id))
				}
			}
			f.must(f.Kill(1))
			settings := maps.Clone(before)
			if tc.controllerListener {
				settings = maps.Clone(after)
			}
			// It listens for two of these, so the others' call is in time on any machine.
			settings["controller.quorum.election.timeout.ms"] = "10000"
			var log logBuffer
			b, err := broker.Start(broker.Config{Settings: settings, FS: vfs.NewMem(), Logger: log.logger()})
			f.must(err)
			defer func() { f.must(b.Close()) }()
			log.wantNone(t, "this node is the controller")
			if !t.Failed() {
				log.await(t, tc.want)
			}
		})
	}
}

func TestAFileThatIsMeantToJoinFormsNoCluster(t *testing.T) {
	t.Parallel()
	for setting, value := range map[string]string{"process.roles": "broker", "controller.quorum.auto.join.enable": "true"} {
		settings := map[string]string{"listeners": "PLAINTEXT://127.0.0.1:0", "controller.listener.names": "CONTROLLER", setting: value}
		b, err := broker.Start(broker.Config{Settings: settings, FS: vfs.NewMem()})
		if err == nil {
			err = b.Close()
		}
		if err == nil || !strings.Contains(err.Error(), setting+"="+value) {
			t.Errorf("with %s=%s, Start gave %v", setting, value, err)
		}
	}
}

func TestAClusterOfOneGoesOnWithAFileThatIsMeantToJoin(t *testing.T) {
	starts := 0
	f := start(t, brokertest.Options{Configure: func(_ int32, cfg *broker.Config) {
		starts++
		if starts > 1 {
			cfg.Settings["process.roles"] = "broker"
			cfg.Settings["controller.listener.names"] = "CONTROLLER"
		}
	}})
	f.must(errors.Join(f.Stop(1), f.Restart(1)))
	f.wantVoters(1, 1)
}
