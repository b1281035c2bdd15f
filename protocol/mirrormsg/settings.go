package mirrormsg

// StoredSecret stands, in a mirror's settings that are shown, for the value of a secret.
const StoredSecret = "<stored secret>"

// SettingName returns kmirror's name for a mirror's setting, which may be given by the name that KIP-1279 has for it.
func SettingName(given string) string {
	switch given {
	case "topics.include", "topics.exclude", "groups.include", "groups.exclude", "topic.properties.exclude":
		return "mirror." + given
	case "acls.include":
		return "mirror.acl.include"
	}
	return given
}
