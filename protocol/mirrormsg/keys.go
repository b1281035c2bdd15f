package mirrormsg

import "github.com/twmb/franz-go/pkg/kmsg"

// The API keys. Apache Kafka has given the proposal's numbers to other RPCs, and vendors use 10000 and up.
const (
	KeyCreateMirror           int16 = 12790
	KeyAddTopicsToMirror      int16 = 12791
	KeyRemoveTopicsFromMirror int16 = 12792
	KeyLastMirroredOffsets    int16 = 12793
	KeyListMirrors            int16 = 12794
	KeyDescribeMirrors        int16 = 12795
	KeyReadMirrorStates       int16 = 12796
	KeyWriteMirrorStates      int16 = 12797
	KeyPauseMirrorTopics      int16 = 12798
	KeyResumeMirrorTopics     int16 = 12799
	KeyDeleteMirror           int16 = 12800
	KeyVerifyMirror           int16 = 12801
)

const (
	// ConfigResourceType selects a mirror's settings in DescribeConfigs and IncrementalAlterConfigs.
	ConfigResourceType kmsg.ConfigResourceType = 64
	// ConfigSource marks a mirror's own settings in DescribeConfigs. Clients know no sources but Kafka's.
	ConfigSource = kmsg.ConfigSourceDynamicTopicConfig
	// CoordinatorType is the key type with which FindCoordinator finds a mirror coordinator.
	CoordinatorType int8 = 3
)

// Requests returns an empty request of each kind, in the order of their keys.
func Requests() []kmsg.Request {
	return []kmsg.Request{
		new(CreateMirrorRequest),
		new(AddTopicsToMirrorRequest),
		new(RemoveTopicsFromMirrorRequest),
		new(LastMirroredOffsetsRequest),
		new(ListMirrorsRequest),
		new(DescribeMirrorsRequest),
		new(ReadMirrorStatesRequest),
		new(WriteMirrorStatesRequest),
		new(PauseMirrorTopicsRequest),
		new(ResumeMirrorTopicsRequest),
		new(DeleteMirrorRequest),
		new(VerifyMirrorRequest),
	}
}

func (*CreateMirrorRequest) Key() int16                 { return KeyCreateMirror }
func (m *CreateMirrorRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *CreateMirrorRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *CreateMirrorRequest) ResponseKind() kmsg.Response {
	return &CreateMirrorResponse{Versioned: m.Versioned}
}

func (*CreateMirrorResponse) Key() int16                 { return KeyCreateMirror }
func (m *CreateMirrorResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *CreateMirrorResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *CreateMirrorResponse) RequestKind() kmsg.Request {
	return &CreateMirrorRequest{Versioned: m.Versioned}
}

func (*AddTopicsToMirrorRequest) Key() int16                 { return KeyAddTopicsToMirror }
func (m *AddTopicsToMirrorRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *AddTopicsToMirrorRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *AddTopicsToMirrorRequest) ResponseKind() kmsg.Response {
	return &AddTopicsToMirrorResponse{Versioned: m.Versioned}
}

func (*AddTopicsToMirrorResponse) Key() int16                 { return KeyAddTopicsToMirror }
func (m *AddTopicsToMirrorResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *AddTopicsToMirrorResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *AddTopicsToMirrorResponse) RequestKind() kmsg.Request {
	return &AddTopicsToMirrorRequest{Versioned: m.Versioned}
}

func (*RemoveTopicsFromMirrorRequest) Key() int16                 { return KeyRemoveTopicsFromMirror }
func (m *RemoveTopicsFromMirrorRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *RemoveTopicsFromMirrorRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *RemoveTopicsFromMirrorRequest) ResponseKind() kmsg.Response {
	return &RemoveTopicsFromMirrorResponse{Versioned: m.Versioned}
}

func (*RemoveTopicsFromMirrorResponse) Key() int16                 { return KeyRemoveTopicsFromMirror }
func (m *RemoveTopicsFromMirrorResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *RemoveTopicsFromMirrorResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *RemoveTopicsFromMirrorResponse) RequestKind() kmsg.Request {
	return &RemoveTopicsFromMirrorRequest{Versioned: m.Versioned}
}

func (*LastMirroredOffsetsRequest) Key() int16                 { return KeyLastMirroredOffsets }
func (m *LastMirroredOffsetsRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *LastMirroredOffsetsRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *LastMirroredOffsetsRequest) ResponseKind() kmsg.Response {
	return &LastMirroredOffsetsResponse{Versioned: m.Versioned}
}

func (*LastMirroredOffsetsResponse) Key() int16                 { return KeyLastMirroredOffsets }
func (m *LastMirroredOffsetsResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *LastMirroredOffsetsResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *LastMirroredOffsetsResponse) RequestKind() kmsg.Request {
	return &LastMirroredOffsetsRequest{Versioned: m.Versioned}
}

func (*ListMirrorsRequest) Key() int16                 { return KeyListMirrors }
func (m *ListMirrorsRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *ListMirrorsRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *ListMirrorsRequest) ResponseKind() kmsg.Response {
	return &ListMirrorsResponse{Versioned: m.Versioned}
}

func (*ListMirrorsResponse) Key() int16                 { return KeyListMirrors }
func (m *ListMirrorsResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *ListMirrorsResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *ListMirrorsResponse) RequestKind() kmsg.Request {
	return &ListMirrorsRequest{Versioned: m.Versioned}
}

func (*DescribeMirrorsRequest) Key() int16                 { return KeyDescribeMirrors }
func (m *DescribeMirrorsRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *DescribeMirrorsRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *DescribeMirrorsRequest) ResponseKind() kmsg.Response {
	return &DescribeMirrorsResponse{Versioned: m.Versioned}
}

func (*DescribeMirrorsResponse) Key() int16                 { return KeyDescribeMirrors }
func (m *DescribeMirrorsResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *DescribeMirrorsResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *DescribeMirrorsResponse) RequestKind() kmsg.Request {
	return &DescribeMirrorsRequest{Versioned: m.Versioned}
}

func (*ReadMirrorStatesRequest) Key() int16                 { return KeyReadMirrorStates }
func (m *ReadMirrorStatesRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *ReadMirrorStatesRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *ReadMirrorStatesRequest) ResponseKind() kmsg.Response {
	return &ReadMirrorStatesResponse{Versioned: m.Versioned}
}

func (*ReadMirrorStatesResponse) Key() int16                 { return KeyReadMirrorStates }
func (m *ReadMirrorStatesResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *ReadMirrorStatesResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *ReadMirrorStatesResponse) RequestKind() kmsg.Request {
	return &ReadMirrorStatesRequest{Versioned: m.Versioned}
}

func (*WriteMirrorStatesRequest) Key() int16                 { return KeyWriteMirrorStates }
func (m *WriteMirrorStatesRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *WriteMirrorStatesRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *WriteMirrorStatesRequest) ResponseKind() kmsg.Response {
	return &WriteMirrorStatesResponse{Versioned: m.Versioned}
}

func (*WriteMirrorStatesResponse) Key() int16                 { return KeyWriteMirrorStates }
func (m *WriteMirrorStatesResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *WriteMirrorStatesResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *WriteMirrorStatesResponse) RequestKind() kmsg.Request {
	return &WriteMirrorStatesRequest{Versioned: m.Versioned}
}

func (*PauseMirrorTopicsRequest) Key() int16                 { return KeyPauseMirrorTopics }
func (m *PauseMirrorTopicsRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *PauseMirrorTopicsRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *PauseMirrorTopicsRequest) ResponseKind() kmsg.Response {
	return &PauseMirrorTopicsResponse{Versioned: m.Versioned}
}

func (*PauseMirrorTopicsResponse) Key() int16                 { return KeyPauseMirrorTopics }
func (m *PauseMirrorTopicsResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *PauseMirrorTopicsResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *PauseMirrorTopicsResponse) RequestKind() kmsg.Request {
	return &PauseMirrorTopicsRequest{Versioned: m.Versioned}
}

func (*ResumeMirrorTopicsRequest) Key() int16                 { return KeyResumeMirrorTopics }
func (m *ResumeMirrorTopicsRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *ResumeMirrorTopicsRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *ResumeMirrorTopicsRequest) ResponseKind() kmsg.Response {
	return &ResumeMirrorTopicsResponse{Versioned: m.Versioned}
}

func (*ResumeMirrorTopicsResponse) Key() int16                 { return KeyResumeMirrorTopics }
func (m *ResumeMirrorTopicsResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *ResumeMirrorTopicsResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *ResumeMirrorTopicsResponse) RequestKind() kmsg.Request {
	return &ResumeMirrorTopicsRequest{Versioned: m.Versioned}
}

func (*DeleteMirrorRequest) Key() int16                 { return KeyDeleteMirror }
func (m *DeleteMirrorRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *DeleteMirrorRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *DeleteMirrorRequest) ResponseKind() kmsg.Response {
	return &DeleteMirrorResponse{Versioned: m.Versioned}
}

func (*DeleteMirrorResponse) Key() int16                 { return KeyDeleteMirror }
func (m *DeleteMirrorResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *DeleteMirrorResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *DeleteMirrorResponse) RequestKind() kmsg.Request {
	return &DeleteMirrorRequest{Versioned: m.Versioned}
}

func (*VerifyMirrorRequest) Key() int16                 { return KeyVerifyMirror }
func (m *VerifyMirrorRequest) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *VerifyMirrorRequest) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *VerifyMirrorRequest) ResponseKind() kmsg.Response {
	return &VerifyMirrorResponse{Versioned: m.Versioned}
}

func (*VerifyMirrorResponse) Key() int16                 { return KeyVerifyMirror }
func (m *VerifyMirrorResponse) AppendTo(b []byte) []byte { return encode(b, m) }
func (m *VerifyMirrorResponse) ReadFrom(b []byte) error  { return decode(b, m) }
func (m *VerifyMirrorResponse) RequestKind() kmsg.Request {
	return &VerifyMirrorRequest{Versioned: m.Versioned}
}
