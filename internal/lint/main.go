// Command lint checks the rule of this project's style that golangci-lint has no linter for: the header of an if or
// a switch runs only a statement whose outcome it tests. Its argument is the root of the tree.
package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: lint DIRECTORY")
		os.Exit(2)
	}
	folded, err := checkTree(os.Args[1])
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(2)
	}
	for _, at := range folded {
		fmt.Printf("%s: this header runs a statement that it does not test; give that a line of its own\n", at)
	}
	if len(folded) > 0 {
		os.Exit(1)
	}
}

func checkTree(root string) (folded []token.Position, err error) {
	files := token.NewFileSet()
	err = filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for _, at := range foldedHeaders(file) {
			folded = append(folded, files.Position(at))
		}
		return nil
	})
	return folded, err
}

func foldedHeaders(file *ast.File) (folded []token.Pos) {
	ast.Inspect(file, func(node ast.Node) bool {
		switch s := node.(type) {
		case *ast.IfStmt:
			if s.Init != nil && !tested(s.Init, s.Cond) {
				folded = append(folded, s.Pos())
			}
		case *ast.SwitchStmt:
			if s.Init != nil && !tested(s.Init, conditions(s)...) {
				folded = append(folded, s.Pos())
			}
		}
		return true
	})
	return folded
}

func conditions(s *ast.SwitchStmt) []ast.Expr {
	if s.Tag != nil {
		return []ast.Expr{s.Tag}
	}
	var all []ast.Expr
	for _, clause := range s.Body.List {
		all = append(all, clause.(*ast.CaseClause).List...)
	}
	return all
}

// tested reports whether a header's statement is an assignment that its conditions look at: at one of a call's
// results, or else at every value.
func tested(statement ast.Stmt, conditions ...ast.Expr) bool {
	assignment, ok := statement.(*ast.AssignStmt)
	if !ok {
		return false
	}
	mentioned := map[string]bool{}
	for _, condition := range conditions {
		ast.Inspect(condition, func(node ast.Node) bool {
			if e, ok := node.(ast.Expr); ok {
				mentioned[types.ExprString(e)] = true
			}
			return true
		})
	}
	untested := slices.DeleteFunc(slices.Clone(assignment.Lhs), func(e ast.Expr) bool { return mentioned[types.ExprString(e)] })
	if len(assignment.Rhs) == 1 {
		return len(untested) < len(assignment.Lhs)
	}
	return len(untested) == 0
}
