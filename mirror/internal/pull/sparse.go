package pull

// A sparse holds a value that is zero in most partitions, and takes only a pointer's room while it is.
type sparse[T comparable] struct{ value *T }

func (s *sparse[T]) get() (value T) {
	if s.value != nil {
		return *s.value
	}
	return value
}

func (s *sparse[T]) set(value T) {
	var zero T
	s.value = nil
	if value != zero {
		s.value = new(value)
	}
}

// edit returns the value for changing in place, until the next set.
func (s *sparse[T]) edit() *T {
	if s.value == nil {
		s.value = new(T)
	}
	return s.value
}
