package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"time"
)

// mutualTLS returns settings for a server and a client that trust only each other.
// A real service would load its certificates instead.
func mutualTLS() (server, client *tls.Config, err error) {
	serverCert, trustServer, err := selfSigned("server")
	if err != nil {
		return nil, nil, err
	}
	clientCert, trustClient, err := selfSigned("client")
	if err != nil {
		return nil, nil, err
	}
	server = &tls.Config{Certificates: serverCert, ClientCAs: trustClient, ClientAuth: tls.RequireAndVerifyClientCert}
	client = &tls.Config{Certificates: clientCert, RootCAs: trustServer, ServerName: "server"}
	return server, client, nil
}

func selfSigned(name string) ([]tls.Certificate, *x509.CertPool, error) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return nil, nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, nil, err
	}
	trust := x509.NewCertPool()
	trust.AddCert(leaf)
	return []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private, Leaf: leaf}}, trust, nil
}
