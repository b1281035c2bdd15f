package props

import (
	"maps"
	"slices"
	"strings"
)

// Format returns the lines of a .properties file that Parse reads as settings, in order of their names.
func Format(settings map[string]string) (lines []string) {
	inValue := strings.NewReplacer(`\`, `\\`, "\n", `\n`, "\r", `\r`, "\t", `\t`, "\f", `\f`)
	inName := strings.NewReplacer(" ", `\ `, "=", `\=`, ":", `\:`, "#", `\#`, "!", `\!`)
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		value := inValue.Replace(settings[name])
		if strings.HasPrefix(value, " ") {
			value = `\` + value
		}
		lines = append(lines, inName.Replace(inValue.Replace(name))+"="+value)
	}
	return lines
}
