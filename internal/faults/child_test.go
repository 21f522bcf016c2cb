package faults

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"math/big"
	"net"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/runtime"
)

const (
	childVariable = "VERBENA_FAULTS_CHILD"
	spinners      = 1024
	// peerTimeout is long enough that a loaded machine does not look like a frozen peer.
	peerTimeout = 2 * time.Second
)

// childSpec is what a child process is to do: serve, on a listener or on the one connection that it dials.
type childSpec struct {
	Config runtime.Config
	TLS    bool
	Dial   string
}

// runChild prints one line when it is ready. Each line of input is a time for
// which to keep every processor busy, and is answered after that.
func runChild(encoded string) int {
	if err := childMain(encoded); err != nil {
		fmt.Fprintln(os.Stderr, "child:", err)
		return 1
	}
	return 0
}

func childMain(encoded string) error {
	var spec childSpec
	if err := json.Unmarshal([]byte(encoded), &spec); err != nil {
		return err
	}
	rt, err := runtime.New(spec.Config)
	if err != nil {
		return err
	}
	if spec.Dial != "" {
		c, err := dialMaybeTLS(context.Background(), rt, spec.Dial, spec.TLS)
		if err != nil {
			return err
		}
		go serve(rt, c)
		fmt.Println(c.Info().LocalAddr)
	} else {
		l, err := listenMaybeTLS(rt, spec.TLS)
		if err != nil {
			return err
		}
		go serveAll(rt, l)
		fmt.Println(l.Addr())
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		d, err := time.ParseDuration(lines.Text())
		if err != nil {
			return err
		}
		spin(d)
		fmt.Println("calm")
	}
	return nil
}

// spin keeps every spinner busy for d. A few begin earlier, for long enough that the
// notice of starvation is sure to get out.
func spin(d time.Duration) {
	const lead = peerTimeout * 3 / 2
	var wg sync.WaitGroup
	start := time.Now()
	for i := range spinners {
		wg.Go(func() {
			if i < spinners*7/8 {
				time.Sleep(time.Until(start.Add(lead)))
			}
			for x := 1; x%1024 != 0 || time.Since(start) < lead+d; {
				x++
			}
		})
	}
	wg.Wait()
}

type child struct {
	*exec.Cmd
	addr   string
	input  io.Writer
	output *bufio.Scanner
}

func startChild(t testing.TB, spec childSpec) *child {
	t.Helper()
	encoded, err := json.Marshal(spec)
	check(t, err)
	self, err := os.Executable()
	check(t, err)
	c := &child{Cmd: exec.Command(self)}
	c.Env, c.Stderr = append(os.Environ(), childVariable+"="+string(encoded), "GOMAXPROCS=2"), os.Stderr
	c.input, err = c.StdinPipe()
	check(t, err)
	output, err := c.StdoutPipe()
	check(t, err)
	c.output = bufio.NewScanner(output)
	check(t, c.Start())
	t.Cleanup(func() { _, _ = c.Process.Kill(), c.Wait() })
	c.addr = c.readLine(t)
	return c
}

func (c *child) readLine(t testing.TB) string {
	t.Helper()
	if !c.output.Scan() {
		t.Fatalf("the child ended: %v", c.Wait())
	}
	return c.output.Text()
}

// tlsConfig serves both roles with mutual TLS. Every process makes the same certificate.
var tlsConfig = sync.OnceValue(func() *tls.Config {
	key := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
	template := &x509.Certificate{SerialNumber: big.NewInt(1), DNSNames: []string{"verbena.test"}, NotAfter: time.Unix(1<<33, 0)}
	der, err := x509.CreateCertificate(nil, template, template, key.Public(), key)
	if err != nil {
		panic(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		panic(err)
	}
	pool := x509.NewCertPool()
	pool.AddCert(leaf)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}},
		RootCAs:      pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert, ServerName: leaf.DNSNames[0],
	}
})

func listenMaybeTLS(rt *runtime.Runtime, secure bool) (*runtime.Listener, error) {
	if !secure {
		return rt.Listen("127.0.0.1:0")
	}
	l, err := tls.Listen("tcp", "127.0.0.1:0", tlsConfig())
	if err != nil {
		return nil, err
	}
	return rt.NewListener(l), nil
}

func dialMaybeTLS(ctx context.Context, rt *runtime.Runtime, addr string, secure bool) (*runtime.Conn, error) {
	if !secure {
		return rt.Dial(ctx, addr)
	}
	sock, err := net.Dial("tcp", addr)
	if err != nil {
		return nil, err
	}
	return rt.Client(ctx, tls.Client(sock, tlsConfig()))
}
