// RUN: ringloom opt %s -p propagate-constants,eliminate-dead-values | filecheck %s
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[SIX:.*]] = ringloom.constant() {ringloom.literal = "6"}
// CHECK-NEXT: %then = ringloom.semantic.multiply(%x, %[[SIX]])
// CHECK-NEXT: func.return %then
func.func @main(%x: !e) -> !e {
  %two = arith.constant 2 : index
  %three = arith.constant 3 : index
  %six = arith.muli %two, %three : index
  %factor = ringloom.cast(%six) : !m
  %less = arith.cmpi slt, %two, %six : index
  %y = scf.if %less -> (!e) {
    %then = ringloom.semantic.multiply(%x, %factor) : !e
    scf.yield %then : !e
  } else {
    %else = "x.unknown"(%x) : (!e) -> !e
    scf.yield %else : !e
  }
  %z = scf.for %i = %six to %three step %two iter_args(%v = %y) -> (!e) {
    %never = "x.unknown"(%v) : (!e) -> !e
    scf.yield %never : !e
  }
  func.return %z : !e
}

// A division by zero is left to the run that reaches it.
// CHECK-LABEL: @fails
// CHECK: arith.divsi
func.func @fails() -> index {
  %zero = arith.constant 0 : index
  %y = arith.divsi %zero, %zero : index
  func.return %y : index
}
