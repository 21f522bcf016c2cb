//go:build linux && !noverbs && !purego

#include "textflag.h"

// func callOnStack(fn, a0, a1, a2, top uintptr) uintptr
TEXT ·callOnStack(SB), NOSPLIT|NOFRAME, $0-48
	MOVQ fn+0(FP), AX
	MOVQ a0+8(FP), DI
	MOVQ a1+16(FP), SI
	MOVQ a2+24(FP), DX
	MOVQ top+32(FP), CX

	// A crash report, SIGQUIT's too, itself crashes if SP is outside the goroutine's
	// bounds. They are its first two words, as cgo also knows. C preserves BX and R12 to R14.
	MOVQ (TLS), R14
	MOVQ 0(R14), BX
	MOVQ 8(R14), R13
	MOVQ SP, R12
	MOVQ $0, 0(R14)
	MOVQ CX, 8(R14)
	MOVQ CX, SP

	CALL AX

	MOVQ R12, SP
	MOVQ BX, 0(R14)
	MOVQ R13, 8(R14)
	MOVQ AX, ret+40(FP)
	RET
