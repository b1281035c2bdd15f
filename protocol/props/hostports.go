package props

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// HostPorts turns a bootstrap.servers value into distinct addresses that can be dialed.
// Entries are separated by commas or spaces, and may begin with a protocol, as in SASL_SSL://host:9092.
func HostPorts(list string) ([]string, error) {
	if strings.Contains(list, "@") {
		return nil, errors.New("an address cannot hold a user name or password; write host:port")
	}
	var addresses []string
	for _, entry := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		bare := entry
		if _, rest, ok := strings.Cut(entry, "://"); ok {
			bare = strings.TrimSuffix(rest, "/")
		}
		host, port, err := net.SplitHostPort(bare)
		if err != nil || host == "" || strings.ContainsFunc(host, notInHost) {
			return nil, fmt.Errorf("%.200q is not host:port, such as broker1:9092 or [::1]:9092", entry)
		}
		n, err := strconv.ParseUint(port, 10, 16)
		if err != nil || n == 0 {
			return nil, fmt.Errorf("%.200q needs a port from 1 to 65535", entry)
		}
		if address := net.JoinHostPort(host, strconv.FormatUint(n, 10)); !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	if len(addresses) == 0 {
		return nil, errors.New("no address given; write host:port")
	}
	return addresses, nil
}

func notInHost(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("-._:%", r)
}
