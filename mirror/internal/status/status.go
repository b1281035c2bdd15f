// Package status shows mirrors to people and to Prometheus: the status page, and the metrics. Both read what the RPCs report.
package status

import (
	"net/http"
	"time"

	"github.com/kmirror/kmirror/broker"
	"github.com/kmirror/kmirror/mirror/internal/ops"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// Page returns the status page, which shows the whole cluster's mirrors whichever broker is asked.
func Page(host *broker.Host, server *ops.Server) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var listed mirrormsg.ListMirrorsResponse
		var described mirrormsg.DescribeMirrorsResponse
		err := server.ListMirrors(r.Context(), new(mirrormsg.ListMirrorsRequest), &listed)
		if err == nil {
			err = server.DescribeMirrors(r.Context(), &mirrormsg.DescribeMirrorsRequest{History: true}, &described)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		Serve(w, r, Cluster{
			ID:        host.Image().ClusterID,
			Broker:    host.ID(),
			Now:       time.Now(),
			Listed:    listed.Mirrors,
			Described: described.Mirrors,
		})
	})
}
