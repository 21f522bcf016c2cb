//go:build linux && !noverbs && !purego

#include "textflag.h"

// func callOnStack(fn, a0, a1, a2, top uintptr) uintptr
TEXT ·callOnStack(SB), NOSPLIT|NOFRAME, $0-48
	MOVQ fn+0(FP), AX
	MOVQ a0+8(FP), DI
	MOVQ a1+16(FP), SI
	MOVQ a2+24(FP), DX
	MOVQ top+32(FP), CX
	MOVQ SP, R12 // C preserves R12
	MOVQ CX, SP
	CALL AX
	MOVQ R12, SP
	MOVQ AX, ret+40(FP)
	RET
