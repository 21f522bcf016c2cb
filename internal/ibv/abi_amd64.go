//go:build linux && !noverbs

package ibv

// mutexSize is the size of a pthread_mutex_t.
const mutexSize = 40
