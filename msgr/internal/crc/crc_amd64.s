#include "textflag.h"

// Each pair moves 128 bits of remainder D bits on: x^(D+32) and x^(D-32) modulo the polynomial,
// bit-reflected and doubled. D is 2048, and then 512.
DATA folds<>+0(SB)/8, $0xdcb17aa4
DATA folds<>+8(SB)/8, $0xb9e02b86
DATA folds<>+16(SB)/8, $0x740eef02
DATA folds<>+24(SB)/8, $0x9e4addf8
GLOBL folds<>(SB), RODATA|NOPTR, $32

// FOLD moves the remainder in acc on by the distance in Z8, and adds next to it.
#define FOLD(acc, next) \
	VPCLMULQDQ $0x00, Z8, acc, Z9 \
	VPCLMULQDQ $0x11, Z8, acc, acc \
	VPTERNLOGQ $0x96, next, Z9, acc

// JOIN folds the four remainders into Z0.
#define JOIN \
	VBROADCASTI32X4 folds<>+16(SB), Z8 \
	FOLD(Z0, Z1) \
	FOLD(Z0, Z2) \
	FOLD(Z0, Z3)

// MOVE copies one vector, and leaves it in reg.
#define MOVE(offset, reg) \
	VMOVDQU64 offset(SI), reg \
	VMOVDQU64 reg, offset(DI)

// func fold(crc uint32, p []byte, rest *[64]byte)
TEXT ·fold(SB), NOSPLIT, $0-40
	MOVL            crc+0(FP), AX
	MOVQ            p_base+8(FP), SI
	MOVQ            p_len+16(FP), CX
	VMOVD           AX, X0
	VPXORQ          (SI), Z0, Z0
	VMOVDQU64       64(SI), Z1
	VMOVDQU64       128(SI), Z2
	VMOVDQU64       192(SI), Z3
	VBROADCASTI32X4 folds<>+0(SB), Z8

wide:
	ADDQ $256, SI
	SUBQ $256, CX
	CMPQ CX, $256
	JB   join
	FOLD(Z0, (SI))
	FOLD(Z1, 64(SI))
	FOLD(Z2, 128(SI))
	FOLD(Z3, 192(SI))
	JMP  wide

join:
	JOIN

narrow:
	TESTQ CX, CX
	JZ    done
	FOLD(Z0, (SI))
	ADDQ  $64, SI
	SUBQ  $64, CX
	JMP   narrow

done:
	MOVQ      rest+32(FP), DI
	VMOVDQU64 Z0, (DI)
	VZEROUPPER
	RET

// func foldCopy(crc uint32, dst *byte, src []byte, rest *[64]byte)
TEXT ·foldCopy(SB), NOSPLIT, $0-48
	MOVL            crc+0(FP), AX
	MOVQ            dst+8(FP), DI
	MOVQ            src_base+16(FP), SI
	MOVQ            src_len+24(FP), CX
	MOVE(0, Z0)
	MOVE(64, Z1)
	MOVE(128, Z2)
	MOVE(192, Z3)
	VMOVD           AX, X4
	VPXORQ          Z4, Z0, Z0
	VBROADCASTI32X4 folds<>+0(SB), Z8

wide:
	ADDQ $256, SI
	ADDQ $256, DI
	SUBQ $256, CX
	JZ   done
	MOVE(0, Z4)
	MOVE(64, Z5)
	MOVE(128, Z6)
	MOVE(192, Z7)
	FOLD(Z0, Z4)
	FOLD(Z1, Z5)
	FOLD(Z2, Z6)
	FOLD(Z3, Z7)
	JMP  wide

done:
	JOIN
	MOVQ      rest+40(FP), DI
	VMOVDQU64 Z0, (DI)
	VZEROUPPER
	RET

// func serial(crc uint32, p []byte) uint32
TEXT ·serial(SB), NOSPLIT, $0-36
	MOVL crc+0(FP), AX
	MOVQ p_base+8(FP), SI
	MOVQ p_len+16(FP), CX
	JMP  moreBlocks

block:
	CRC32Q (SI), AX
	CRC32Q 8(SI), AX
	CRC32Q 16(SI), AX
	CRC32Q 24(SI), AX
	ADDQ   $32, SI

moreBlocks:
	SUBQ $32, CX
	JGE  block
	ADDQ $32, CX
	JMP  moreWords

word:
	CRC32Q (SI), AX
	ADDQ   $8, SI

moreWords:
	SUBQ $8, CX
	JGE  word
	ADDQ $8, CX
	JZ   done

byte:
	CRC32B (SI), AX
	INCQ   SI
	DECQ   CX
	JNZ    byte

done:
	MOVL AX, ret+32(FP)
	RET
