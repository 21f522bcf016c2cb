package main

import (
	_ "embed"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/internal/simcard"
)

var oneCard = simcard.Machine{Spin: true}

// install puts simulated cards in a folder that lasts as long as s, and returns the environment that shows them.
func (s *stage) install(m simcard.Machine) (dir string, env []string, err error) {
	if dir, err = os.MkdirTemp("", "verbena-bench"); err != nil {
		return "", nil, err
	}
	s.undo = append(s.undo, func() error { return os.RemoveAll(dir) })
	env, err = m.Install(s.ctx, dir)
	return dir, env, err
}

// connectMessages holds both ends, so that no goroutine has to wake another.
func connectMessages(w *worker) measurer {
	l := w.listen()
	near := w.dial(l.Addr().String())
	far := must(l.Accept(w.ctx))
	out, in := make([]byte, w.Spec.Size), make([]byte, w.Spec.Size)
	perf.Scramble(out)
	exchange := func(n int) error {
		for range n {
			if err := near.SendBytes(w.ctx, out); err != nil {
				return err
			}
			if _, err := far.RecvInto(w.ctx, in); err != nil {
				return err
			}
		}
		return nil
	}
	return w.timing(perf.Workload{Do: exchange, Check: func() error { return perf.CheckEcho(out, in) }})
}

//go:embed verbsloop/loop.c
var loopSource string

// verbsLoop is a mode of that program, on the simulated card.
type verbsLoop string

func (mode verbsLoop) start(s *stage) (runner, error) {
	dir, env, err := s.install(oneCard)
	if err != nil {
		return nil, err
	}
	program := filepath.Join(dir, "loop")
	cc := command(s.ctx, []string{"cc", "-O2", "-Wall", "-o", program, "-xc", "-", "-libverbs"})
	cc.Stdin = strings.NewReader(loopSource)
	if out, err := cc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("the C loop does not compile (%w); install gcc and libibverbs-dev\n%s", err, out)
	}
	return func() (sample, error) {
		loop := command(s.ctx, []string{program, string(mode), fmt.Sprint(runLength.Milliseconds())})
		loop.Env, loop.Stderr = append(os.Environ(), env...), os.Stderr
		out, err := loop.Output()
		if err != nil {
			return sample{}, fmt.Errorf("the C loop: %w", err)
		}
		value, err := positive(string(out))
		return sample{value: value}, err
	}, nil
}
