// RUN: ringloom opt %s -p hoist-invariants | filecheck %s
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>
!p = !ringloom.plaintext<{}>

// An encoding and a rotation leave both loops. What allocates, or may fail in a loop that may not run, stays.
// CHECK: ringloom.ckks.encode
// CHECK-NEXT: ringloom.ckks.rotate
// CHECK-NEXT: scf.for
// CHECK-NEXT: %outer = ringloom.ckks.add(%u, %turned)
// CHECK-NEXT: scf.for
// CHECK-NEXT: ringloom.memory.copy
// CHECK-NEXT: arith.divsi
// CHECK-NEXT: ringloom.ckks.add_plaintext
func.func @main(%x: !e, %w: !m, %n: index) -> !e {
  %z = scf.for %i = %n to %n step %n iter_args(%u = %x) -> (!e) {
    %y = scf.for %j = %n to %n step %n iter_args(%v = %u) -> (!e) {
      %p = ringloom.ckks.encode(%w) : !p
      %turned = ringloom.ckks.rotate(%x) {shift = 1} : !e
      %outer = ringloom.ckks.add(%u, %turned) : !e
      %own = ringloom.memory.copy(%x) : !e
      %ratio = arith.divsi %n, %n : index
      %next = ringloom.ckks.add_plaintext(%v, %p) : !e
      scf.yield %next : !e
    }
    scf.yield %y : !e
  }
  func.return %z : !e
}
