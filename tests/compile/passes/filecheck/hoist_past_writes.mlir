// RUN: ringloom opt %s -p hoist-invariants | filecheck %s
!e = !ringloom.encrypted<{}>

// CHECK: scf.for
// CHECK-NEXT: ringloom.ckks.negate(%x)
func.func @main(%x: !e, %n: index) -> !e {
  %z = scf.for %i = %n to %n step %n iter_args(%v = %x) -> (!e) {
    %next = ringloom.ckks.negate(%x) : !e
    "x.write"(%x) : (!e) -> ()
    scf.yield %next : !e
  }
  func.return %z : !e
}
