package pollers

// LimitMessages stands in for a device whose largest message is n bytes.
func (q *Queue) LimitMessages(n int) { q.core.maxMessage = n }

var SourceGID = sourceGID
