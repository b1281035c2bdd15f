package metadata

import "encoding/json"

// stored is the JSON of an ACL. Its enums are the protocol's numbers: kmsg writes a value that it has no name
// for as text that it cannot read back, and a source may be newer than kmsg.
func (a *OwnedACL) stored() any {
	return &struct {
		ResourceType *int8   `json:"resourceType"`
		ResourceName *string `json:"resourceName"`
		PatternType  *int8   `json:"patternType"`
		Principal    *string `json:"principal"`
		Host         *string `json:"host"`
		Operation    *int8   `json:"operation"`
		Permission   *int8   `json:"permission"`
		Owner        *string `json:"owner"`
	}{
		(*int8)(&a.ResourceType), &a.ResourceName, (*int8)(&a.PatternType), &a.Principal, &a.Host,
		(*int8)(&a.Operation), (*int8)(&a.Permission), &a.Owner,
	}
}

// MarshalJSON implements json.Marshaler.
func (a *OwnedACL) MarshalJSON() ([]byte, error) { return json.Marshal(a.stored()) }

// UnmarshalJSON implements json.Unmarshaler.
func (a *OwnedACL) UnmarshalJSON(data []byte) error { return json.Unmarshal(data, a.stored()) }
