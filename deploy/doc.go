// Package deploy holds no code: only files for operators, and the tests that keep them true.
package deploy
