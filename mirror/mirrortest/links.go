package mirrortest

import "time"

// CutLink breaks the cluster's connections to source, and refuses new ones until HealLinks.
// Like the other faults of a link, it affects only this cluster's mirrors: clients still reach both clusters.
func (c *Cluster) CutLink(source Source) { c.rig.CutLink(source.ListenAddrs()...) }

// BlackholeLink is CutLink without a sign: whatever is sent either way is dropped, so only a timeout can tell.
func (c *Cluster) BlackholeLink(source Source) { c.rig.BlackholeLink(source.ListenAddrs()...) }

// A Speed describes a slow link. A field that is zero slows nothing.
type Speed struct {
	// Delay is added to every request.
	Delay time.Duration
	// BytesPerSecond bounds what the cluster reads from the source, over all connections together.
	BytesPerSecond int
}

// SlowLink holds the cluster's connections to source, open and new, to a speed until HealLinks or the next SlowLink.
func (c *Cluster) SlowLink(source Source, s Speed) {
	c.rig.SlowLink(s.Delay, s.BytesPerSecond, source.ListenAddrs()...)
}

// HealLinks undoes CutLink, BlackholeLink and SlowLink, for every source.
func (c *Cluster) HealLinks() { c.rig.HealLinks() }
