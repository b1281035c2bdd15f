package mirror

import (
	"cmp"
	"net/http"
	"time"

	"github.com/kmirror/kmirror/mirror/internal/status"
	"github.com/kmirror/kmirror/protocol/mirrormsg"
)

// statusPage shows the whole cluster's mirrors, whichever broker is asked.
func (e *Extension) statusPage(w http.ResponseWriter, r *http.Request) {
	var listed mirrormsg.ListMirrorsResponse
	var described mirrormsg.DescribeMirrorsResponse
	if err := cmp.Or(e.listMirrors(r.Context(), nil, &listed), e.describeMirrors(r.Context(), &mirrormsg.DescribeMirrorsRequest{History: true}, &described)); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	status.Serve(w, r, status.Cluster{ID: e.host.Image().ClusterID, Broker: e.host.ID(), Now: time.Now(), Listed: listed.Mirrors, Described: described.Mirrors})
}
