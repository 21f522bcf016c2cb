package main

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"net"

	"github.com/verbena-rdma/verbena/internal/perf"
)

func serveByteStream(w *worker) {
	go acceptAll(w, w.netListen().Accept, func(c net.Conn) error { return serveBytes(c, w.Spec) })
}

func serveBytes(c net.Conn, spec perf.Spec) error {
	buf := make([]byte, spec.Size)
	if spec.Op == perf.Send {
		return sinkBytes(c, buf)
	}
	for {
		if _, err := io.ReadFull(c, buf); err != nil {
			return err
		}
		if _, err := c.Write(buf); err != nil {
			return err
		}
	}
}

// connectByteStream is perf.Echo or perf.Send on a net.Conn.
func connectByteStream(w *worker) measurer {
	c := must(w.netDial(w.ctx, w.Server[0]))
	out := make([]byte, w.Spec.Size)
	perf.Scramble(out)
	if w.Spec.Op == perf.Send {
		return w.timing(sendingBytes(c, out))
	}
	in := make([]byte, len(out))
	echo := func() error {
		if _, err := c.Write(out); err != nil {
			return err
		}
		_, err := io.ReadFull(c, in)
		return err
	}
	return w.timing(repeating(echo, func() error { return perf.CheckEcho(out, in) }))
}

// sendingBytes announces a number of blocks, sends them and awaits an answer. For
// none, that is the checksum of the latest block.
func sendingBytes(c net.Conn, block []byte) perf.Workload {
	var answer uint32
	send := func(blocks int) error {
		if err := binary.Write(c, binary.LittleEndian, uint32(blocks)); err != nil {
			return err
		}
		for range blocks {
			if _, err := c.Write(block); err != nil {
				return err
			}
		}
		return binary.Read(c, binary.LittleEndian, &answer)
	}
	return perf.Workload{Do: send, Check: func() error {
		err := send(0)
		if err == nil && answer != crc32.ChecksumIEEE(block) {
			return perf.ErrCorrupt
		}
		perf.Scramble(block)
		return err
	}}
}

func sinkBytes(c net.Conn, block []byte) error {
	for {
		var blocks, answer uint32
		if err := binary.Read(c, binary.LittleEndian, &blocks); err != nil {
			return err
		}
		for range blocks {
			if _, err := io.ReadFull(c, block); err != nil {
				return err
			}
		}
		if blocks == 0 {
			answer = crc32.ChecksumIEEE(block)
		}
		if err := binary.Write(c, binary.LittleEndian, answer); err != nil {
			return err
		}
	}
}
