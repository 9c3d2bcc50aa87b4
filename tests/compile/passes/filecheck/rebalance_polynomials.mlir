// RUN: ringloom opt %s -p rebalance-polynomials,default,assign-ckks-states | filecheck %s
!e = !ringloom.encrypted<{}>
!s = !ringloom.message<{role = "static"}>

!fresh = !ringloom.encrypted<{depth = 0}>

// ((3x + 3)x + 3)x takes two levels in place of three.
// CHECK: func.func @horner{{.*}} -> {{.*}}depth = 2
func.func @horner(%x: !fresh) -> !e {
  %three = ringloom.constant() {ringloom.literal = "3"} : !s
  %a = ringloom.semantic.multiply(%three, %x) : !e
  %b = ringloom.semantic.add(%a, %three) : !e
  %c = ringloom.semantic.multiply(%b, %x) : !e
  %d = ringloom.semantic.add(%c, %three) : !e
  %z = ringloom.semantic.multiply(%d, %x) : !e
  func.return %z : !e
}

// (x - 1000)^2 is not multiplied out, which would cancel.
// CHECK-LABEL: @factored
// CHECK-NOT: "1000000"
// CHECK: ringloom.ckks.multiply(%a, %a)
func.func @factored(%x: !fresh) -> !e {
  %root = ringloom.constant() {ringloom.literal = "1000"} : !s
  %a = ringloom.semantic.subtract(%x, %root) : !e
  %z = ringloom.semantic.multiply(%a, %a) : !e
  func.return %z : !e
}
