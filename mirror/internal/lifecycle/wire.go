package lifecycle

// The stored types and those of the wire are apart, so that either can gain a field alone. This file converts between them.

import "github.com/kmirror/kmirror/protocol/mirrormsg"

func convert[From, To any](list []From, one func(From) To) []To {
	var converted []To
	for _, item := range list {
		converted = append(converted, one(item))
	}
	return converted
}

// Wire returns the cause as RPCs carry it.
func (c Cause) Wire() mirrormsg.Cause {
	return mirrormsg.Cause{Kind: c.Kind, Message: c.Message, SinceMillis: c.SinceMillis}
}

func causeOf(c mirrormsg.Cause) Cause {
	return Cause{Kind: c.Kind, Message: c.Message, SinceMillis: c.SinceMillis}
}

// Wire returns the range as RPCs carry it.
func (l LostRange) Wire() mirrormsg.LostRange {
	return mirrormsg.LostRange{StartOffset: l.StartOffset, EndOffset: l.EndOffset, FoundMillis: l.FoundMillis}
}

func lostRangeOf(l mirrormsg.LostRange) LostRange {
	return LostRange{StartOffset: l.StartOffset, EndOffset: l.EndOffset, FoundMillis: l.FoundMillis}
}

// Wire returns the cut as RPCs carry it.
func (c Cut) Wire() mirrormsg.Cut {
	return mirrormsg.Cut{Partition: c.Partition, Offset: c.Offset, Records: c.Records, Reason: c.Reason}
}

func cutOf(c mirrormsg.Cut) Cut {
	return Cut{Partition: c.Partition, Offset: c.Offset, Records: c.Records, Reason: c.Reason}
}

// Wire returns the receipt as RPCs carry it.
func (r Receipt) Wire() mirrormsg.Receipt {
	return mirrormsg.Receipt{
		Partition:           r.Partition,
		LastMirroredOffset:  r.mirroredEnd() - 1,
		LostRecords:         r.LostRecords,
		AbortedTransactions: r.AbortedTransactions,
		ExpiringRecords:     r.ExpiringRecords,
		Guarantee:           r.Guarantee,
		RolledBackRecords:   r.RolledBackRecords,
		Shortfall:           r.Shortfall,
	}
}

func receiptOf(r mirrormsg.Receipt) Receipt {
	return Receipt{
		Partition:           r.Partition,
		LastMirroredOffset:  r.LastMirroredOffset,
		LostRecords:         r.LostRecords,
		AbortedTransactions: r.AbortedTransactions,
		ExpiringRecords:     r.ExpiringRecords,
		Guarantee:           r.Guarantee,
		RolledBackRecords:   r.RolledBackRecords,
		Shortfall:           r.Shortfall,
	}
}

// Wire returns those fields of the record that every release has a place for on the wire.
func (r Record) Wire() mirrormsg.PartitionState {
	return mirrormsg.PartitionState{
		Partition:      r.Partition,
		Run:            r.AddEpoch,
		LeaderEpoch:    r.LeaderEpoch,
		Revision:       r.Revision,
		State:          r.State,
		SinceMillis:    r.SinceMillis,
		Request:        r.Request,
		Aligned:        r.Aligned,
		Afresh:         r.Emptied,
		SourceEpoch:    r.SourceEpoch,
		SourceOffset:   r.SourceOffset,
		CaughtUpMillis: r.CaughtUpMillis,
		Causes:         convert(r.Causes, Cause.Wire),
		LostRanges:     convert(r.LostRanges, LostRange.Wire),
		Cuts:           convert(r.Cuts, Cut.Wire),
		StoppedMillis:  r.StoppedMillis,
		Receipt:        r.Receipt.Wire(),
		StopEpoch:      r.StopEpoch,
	}
}

// RecordOf reverses Record.Wire.
func RecordOf(s mirrormsg.PartitionState) Record {
	return Record{
		Partition:      s.Partition,
		AddEpoch:       s.Run,
		LeaderEpoch:    s.LeaderEpoch,
		Revision:       s.Revision,
		State:          s.State,
		SinceMillis:    s.SinceMillis,
		Request:        s.Request,
		Aligned:        s.Aligned,
		Emptied:        s.Afresh,
		SourceEpoch:    s.SourceEpoch,
		SourceOffset:   s.SourceOffset,
		CaughtUpMillis: s.CaughtUpMillis,
		Causes:         convert(s.Causes, causeOf),
		LostRanges:     convert(s.LostRanges, lostRangeOf),
		Cuts:           convert(s.Cuts, cutOf),
		StoppedMillis:  s.StoppedMillis,
		Receipt:        receiptOf(s.Receipt),
		StopEpoch:      s.StopEpoch,
	}
}
