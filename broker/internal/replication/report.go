package replication

import (
	"slices"

	"github.com/kmirror/kmirror/broker/metadata"
)

// maxReportedEpochs bounds a report. Logs that were ever in sync together differ only in their last few epochs.
const maxReportedEpochs = 64

// Report describes, for an election, a log that runs from start to last.
func Report(log Epochs, start int64, last metadata.EpochEnd) metadata.LogReport {
	r := metadata.LogReport{Epochs: []metadata.EpochEnd{last}}
	for {
		var earlier metadata.EpochEnd
		earlier.Epoch, earlier.End = log.EpochEnd(last.Epoch - 1)
		if earlier.End <= start || earlier.End >= last.End || len(r.Epochs) == maxReportedEpochs {
			r.Start = earlier.End
			slices.Reverse(r.Epochs)
			return r
		}
		r.Epochs = append(r.Epochs, earlier)
		last = earlier
	}
}
