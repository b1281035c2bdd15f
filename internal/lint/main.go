// Command lint checks the rules of this project's style that golangci-lint has no linter for: the header of an if or
// a switch runs only a statement whose outcome it tests, and no two statements of a block share a line. Its argument
// is the root of the tree.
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
	findings, err := checkTree(os.Args[1])
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(2)
	}
	for _, finding := range findings {
		fmt.Println(finding)
	}
	if len(findings) > 0 {
		os.Exit(1)
	}
}

func checkTree(root string) (findings []string, err error) {
	files := token.NewFileSet()
	err = filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		report := func(at token.Pos, problem string) {
			findings = append(findings, fmt.Sprintf("%s: %s; give it a line of its own", files.Position(at), problem))
		}
		for _, at := range foldedHeaders(file) {
			report(at, "this header runs a statement that it does not test")
		}
		for _, at := range sharedLines(files, file) {
			report(at, "this statement follows another on the same line")
		}
		return nil
	})
	return findings, err
}

// sharedLines finds the statements that begin on the line where the one before them ends. gofmt leaves those in
// short function bodies.
func sharedLines(files *token.FileSet, file *ast.File) (shared []token.Pos) {
	ast.Inspect(file, func(node ast.Node) bool {
		var statements []ast.Stmt
		switch n := node.(type) {
		case *ast.BlockStmt:
			statements = n.List
		case *ast.CaseClause:
			statements = n.Body
		case *ast.CommClause:
			statements = n.Body
		}
		for i := 1; i < len(statements); i++ {
			if files.Position(statements[i-1].End()).Line == files.Position(statements[i].Pos()).Line {
				shared = append(shared, statements[i].Pos())
			}
		}
		return true
	})
	return shared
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
