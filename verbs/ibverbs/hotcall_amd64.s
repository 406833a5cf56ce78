//go:build !noverbs

#include "textflag.h"
#include "go_asm.h"

GLOBL ·trampoline(SB), NOPTR|RODATA, $8
DATA ·trampoline(SB)/8, $spread<>(SB)

// spread is a C function that takes a *hotCall, and makes that call.
TEXT spread<>(SB), NOSPLIT|NOFRAME, $0
	MOVQ hotCall_fn(DI), AX
	MOVQ (hotCall_args+16)(DI), DX
	MOVQ (hotCall_args+8)(DI), SI
	MOVQ hotCall_args(DI), DI
	JMP  AX
