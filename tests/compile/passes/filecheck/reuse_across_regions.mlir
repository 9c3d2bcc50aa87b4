// RUN: ringloom opt %s -p reuse-intermediates | filecheck %s
!e = !ringloom.encrypted<{}>

// A region sees what stands before it, and nothing of its sibling.
// CHECK-LABEL: @scopes
// CHECK: scf.if
// CHECK-NEXT: %[[THEN:.*]] = ringloom.ckks.conjugate(%outer)
// CHECK-NEXT: scf.yield %[[THEN]]
// CHECK-NEXT: } else {
// CHECK-NEXT: ringloom.ckks.conjugate(%outer)
func.func @scopes(%x: !e, %c: i1) -> !e {
  %outer = ringloom.ckks.negate(%x) : !e
  %z = scf.if %c -> (!e) {
    %again = ringloom.ckks.negate(%x) : !e
    %then = ringloom.ckks.conjugate(%again) : !e
    scf.yield %then : !e
  } else {
    %else = ringloom.ckks.conjugate(%outer) : !e
    scf.yield %else : !e
  }
  func.return %z : !e
}

// %same is x in every round, and %other only in the first.
// CHECK-LABEL: @rounds
// CHECK: scf.for
// CHECK-NEXT: %b = ringloom.ckks.negate(%other)
// CHECK-NEXT: ringloom.ckks.add(%outer, %b)
func.func @rounds(%x: !e, %n: index) -> !e {
  %outer = ringloom.ckks.negate(%x) : !e
  %y, %z = scf.for %i = %n to %n step %n iter_args(%same = %x, %other = %x) -> (!e, !e) {
    %a = ringloom.ckks.negate(%same) : !e
    %b = ringloom.ckks.negate(%other) : !e
    %sum = ringloom.ckks.add(%a, %b) : !e
    scf.yield %same, %sum : !e, !e
  }
  func.return %z : !e
}
