package tests

// These tests read the source, and hold the walls between the parts of the mirror that docs/design.md describes.

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const mirrorParts = "github.com/kmirror/kmirror/mirror/internal/"

// A partFile is a source file, other than a test, of a package under mirror/internal or of package mirror.
type partFile struct {
	part    string
	syntax  *ast.File
	imports []string
}

func readMirrorParts(t *testing.T) (*token.FileSet, []partFile) {
	inParts, _ := filepath.Glob("../mirror/internal/*/*.go")
	wiring, _ := filepath.Glob("../mirror/*.go")
	positions := token.NewFileSet()
	var files []partFile
	for _, name := range slices.Concat(inParts, wiring) {
		file := partFile{part: filepath.Base(filepath.Dir(name))}
		if strings.HasSuffix(name, "_test.go") || file.part == "rig" { // The rig is for tests.
			continue
		}
		var err error
		if file.syntax, err = parser.ParseFile(positions, name, nil, 0); err != nil {
			t.Fatal(err)
		}
		for _, spec := range file.syntax.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			file.imports = append(file.imports, imported)
		}
		files = append(files, file)
	}
	if len(files) < 50 {
		t.Fatalf("found only %d files", len(files))
	}
	return positions, files
}

func TestMirrorPartsImportOnlyThoseBelowThem(t *testing.T) {
	layers := [][]string{
		{"gather", "pattern", "retry", "stored", "text", "throttle"},
		{"aclrule", "consistency", "logmatch", "pushplan"},
		{"lifecycle", "meter"},
		{"remote", "state"},
		{"intent", "target"},
		{"push"},
		{"pull"},
		{"cluster"},
		{"marks"},
		{"syncer"},
		{"ops"},
		{"status"},
		{"mirror"},
	}
	layerOf := func(part string) int {
		return slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, part) })
	}
	pure := []string{"consistency", "lifecycle", "logmatch", "pushplan"}
	impure := regexp.MustCompile(`^(os|net|sync|log)(/|$)|/kmirror/(broker|storage)|/pkg/kgo$`)
	positions, files := readMirrorParts(t)
	for _, file := range files {
		name := positions.Position(file.syntax.Pos()).Filename
		if layerOf(file.part) < 0 {
			t.Errorf("%s is in no layer", name)
		}
		if file.part == "mirror" && filepath.Base(name) != "mirror.go" {
			t.Errorf("%s belongs in a part: package mirror is only wiring", name)
		}
		for _, imported := range file.imports {
			part, isPart := strings.CutPrefix(imported, mirrorParts)
			if isPart && layerOf(part) >= layerOf(file.part) || slices.Contains(pure, file.part) && impure.MatchString(imported) {
				t.Errorf("%s imports %s", name, imported)
			}
		}
	}
}

func TestNoTypeEmbedsAPartOfTheMirror(t *testing.T) {
	positions, files := readMirrorParts(t)
	for _, file := range files {
		isOurs := func(embedded ast.Expr) bool {
			for {
				switch e := embedded.(type) {
				case *ast.StarExpr:
					embedded = e.X
				case *ast.IndexExpr:
					embedded = e.X
				case *ast.IndexListExpr:
					embedded = e.X
				case *ast.SelectorExpr:
					return slices.ContainsFunc(file.imports, func(imported string) bool {
						return strings.HasPrefix(imported, mirrorParts) && path.Base(imported) == e.X.(*ast.Ident).Name
					})
				default:
					return e.(*ast.Ident).Name != "error"
				}
			}
		}
		for node := range ast.Preorder(file.syntax) {
			if structure, ok := node.(*ast.StructType); ok {
				for _, field := range structure.Fields.List {
					if len(field.Names) == 0 && isOurs(field.Type) {
						t.Errorf("%s: give this field a name", positions.Position(field.Pos()))
					}
				}
			}
		}
	}
}

// A lock is taken as receiver.field.Lock(), or is a local variable. A method whose name ends in Locked needs its receiver's lock, so
// only that receiver's methods may call it.
func TestEachLockOfTheMirrorIsTakenOnlyByItsOwnType(t *testing.T) {
	positions, files := readMirrorParts(t)
	takesLock := regexp.MustCompile(`^(Try)?R?Lock$`)
	locks := 0
	for _, file := range files {
		for _, declaration := range file.syntax.Decls {
			receiver := ""
			if function, ok := declaration.(*ast.FuncDecl); ok && function.Recv != nil && len(function.Recv.List[0].Names) > 0 {
				receiver = function.Recv.List[0].Names[0].Name
			}
			for node := range ast.Preorder(declaration) {
				method, ok := node.(*ast.SelectorExpr)
				if !ok {
					continue
				}
				owner := method.X
				if field, isField := method.X.(*ast.SelectorExpr); isField && takesLock.MatchString(method.Sel.Name) {
					owner = field.X
					locks++
				} else if !strings.HasSuffix(method.Sel.Name, "Locked") {
					continue
				}
				if name, ok := owner.(*ast.Ident); !ok || name.Name != receiver {
					t.Errorf("%s: %s is used outside the methods of the lock's type", positions.Position(method.Pos()), method.Sel.Name)
				}
			}
		}
	}
	if locks == 0 {
		t.Error("found no lock")
	}
}

func TestPrivateCallsTakeTheirKeysFromOneTableThatTheManualLists(t *testing.T) {
	read := func(name string) string {
		text, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	manual := read("../docs/protocol.md")
	names := map[string]string{}
	for _, call := range regexp.MustCompile(`Call(\w+) +int16 = (\d+)`).FindAllStringSubmatch(read("../protocol/calls.go"), -1) {
		name, key := call[1], call[2]
		if names[key] != "" {
			t.Errorf("%s and %s have the key %s", name, names[key], key)
		}
		names[key] = name
		if !strings.Contains(manual, "\n| "+key+" | "+name+" |") {
			t.Errorf("docs/protocol.md has no row for %s", name)
		}
	}
	inBroker, _ := filepath.Glob("../broker/internal/*/*.go")
	inMirror, _ := filepath.Glob("../mirror/internal/*/*.go")
	definition := regexp.MustCompile(`Call\[.*\]\{Key: ([\w.]+), Name: "(\w+)"`)
	defined := 0
	for _, file := range slices.Concat(inBroker, inMirror) {
		for _, call := range definition.FindAllStringSubmatch(read(file), -1) {
			defined++
			if call[1] != "protocol.Call"+call[2] {
				t.Errorf("%s: the key of %s must be protocol.Call%[2]s", file, call[2])
			}
		}
	}
	if defined != len(names) {
		t.Errorf("%d calls are defined, and the table has %d", defined, len(names))
	}
}
