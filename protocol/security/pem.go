package security

import (
	"bytes"
	"crypto"
	"crypto/cipher"
	"crypto/des"
	"crypto/sha1"
	"crypto/x509"
	"encoding/asn1"
	"encoding/base64"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf16"

	"github.com/youmark/pkcs8"
)

var pemBlock = regexp.MustCompile(`(?s)-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END [A-Z0-9 ]+-----`)

// pemBlocks is pem.Decode for text that has been through a settings file, where line ends become spaces, \n or nothing.
func pemBlocks(text []byte) (blocks []*pem.Block, err error) {
	for _, m := range pemBlock.FindAllSubmatch(text, -1) {
		if block, _ := pem.Decode(m[0]); block != nil {
			blocks = append(blocks, block)
			continue
		}
		body := strings.NewReplacer(`\n`, "", `\r`, "").Replace(string(m[2]))
		der, err := base64.StdEncoding.DecodeString(strings.Join(strings.Fields(body), ""))
		if err != nil {
			return nil, fmt.Errorf("a %s block is not valid base64", m[1])
		}
		blocks = append(blocks, &pem.Block{Type: string(m[1]), Bytes: der})
	}
	return blocks, nil
}

// readPEM returns the certificates in some text and, if wantKey is set, the first private key.
func readPEM(text []byte, password string, wantKey bool) (s store, err error) {
	blocks, err := pemBlocks(text)
	for _, block := range blocks {
		if block.Type == "CERTIFICATE" {
			err = errors.Join(err, s.add(block.Bytes))
		} else if wantKey && s.key == nil && strings.HasSuffix(block.Type, "PRIVATE KEY") {
			var keyErr error
			s.key, keyErr = readKey(block, password)
			err = errors.Join(err, keyErr)
		}
	}
	return s, err
}

var errKeyPassword = errors.New("cannot decrypt the private key; check ssl.key.password")

func readKey(block *pem.Block, password string) (crypto.Signer, error) {
	der := block.Bytes
	switch {
	case block.Type == "ENCRYPTED PRIVATE KEY":
		return decryptPKCS8(der, password)
	case block.Headers["DEK-Info"] != "":
		// Weak, but it is what openssl genrsa -aes256 used to write.
		plain, _ := x509.DecryptPEMBlock(block, []byte(password)) //nolint:staticcheck // See above.
		if key, err := parseKey(plain); err == nil {
			return key, nil
		}
		return nil, errKeyPassword
	}
	return parseKey(der)
}

func parseKey(der []byte) (crypto.Signer, error) {
	if key, err := x509.ParsePKCS1PrivateKey(der); err == nil {
		return key, nil
	}
	if key, err := x509.ParseECPrivateKey(der); err == nil {
		return key, nil
	}
	key, _ := x509.ParsePKCS8PrivateKey(der)
	return signer(key)
}

func signer(key any) (crypto.Signer, error) {
	if s, ok := key.(crypto.Signer); ok {
		return s, nil
	}
	return nil, errors.New("the private key is not a valid RSA, ECDSA or Ed25519 key")
}

func decryptPKCS8(der []byte, password string) (key crypto.Signer, err error) {
	defer func() {
		if recover() != nil { // The ciphers panic on lengths that the library does not check.
			key, err = nil, errKeyPassword
		}
	}()
	var legacy struct {
		Scheme struct {
			ID     asn1.ObjectIdentifier
			Params struct {
				Salt       []byte
				Iterations int
			}
		}
		Data []byte
	}
	// PBE-SHA1-3DES is what guides to Kafka prescribe, since older JVMs read nothing newer. The library lacks it.
	const pbeSHA13DES = "1.2.840.113549.1.12.1.3"
	_, err = asn1.Unmarshal(der, &legacy)
	if err == nil && legacy.Scheme.ID.String() == pbeSHA13DES && legacy.Scheme.Params.Iterations <= 10_000_000 {
		p := legacy.Scheme.Params
		block, _ := des.NewTripleDESCipher(pkcs12Key(1, 24, password, p.Salt, p.Iterations))
		cipher.NewCBCDecrypter(block, pkcs12Key(2, 8, password, p.Salt, p.Iterations)).CryptBlocks(legacy.Data, legacy.Data)
		if key, err := parseKey(legacy.Data); err == nil {
			return key, nil
		}
		return nil, errKeyPassword
	}
	parsed, _, err := pkcs8.ParsePrivateKey(der, []byte(password))
	if err != nil && (password == "" || strings.Contains(err.Error(), "incorrect password")) {
		return nil, errKeyPassword
	}
	if err != nil {
		return nil, fmt.Errorf("cannot decrypt the private key (convert it with openssl pkcs8 -topk8 -v2 aes256): %w", err)
	}
	return signer(parsed)
}

// pkcs12Key derives size bytes for a purpose, as in RFC 7292, appendix B.2, with SHA-1.
func pkcs12Key(purpose byte, size int, password string, salt []byte, iterations int) (out []byte) {
	const v = sha1.BlockSize
	fill := func(b []byte) []byte { return bytes.Repeat(b, v)[:(len(b)+v-1)/v*v] }
	var bmp []byte
	for _, unit := range utf16.Encode([]rune(password + "\x00")) {
		bmp = binary.BigEndian.AppendUint16(bmp, unit)
	}
	input := slices.Concat(fill([]byte{purpose}), fill(salt), fill(bmp))
	for len(out) < size {
		sum := sha1.Sum(input)
		for range iterations - 1 {
			sum = sha1.Sum(sum[:])
		}
		out = append(out, sum[:]...)
		addend := fill(sum[:])
		for block := range slices.Chunk(input[v:], v) {
			for i, carry := v-1, 1; i >= 0; i-- {
				carry += int(block[i]) + int(addend[i])
				block[i] = byte(carry)
				carry >>= 8
			}
		}
	}
	return out[:size]
}

func encodeCertificates(certificates []*x509.Certificate) string {
	var text []byte
	for _, c := range certificates {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Raw})...)
	}
	return string(text)
}
