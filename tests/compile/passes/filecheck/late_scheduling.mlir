// RUN: ringloom opt %s -p insert-relinearization,insert-rescale,late-rescale,late-relinearization | filecheck %s
!e = !ringloom.encrypted<{}>
!p = !ringloom.plaintext<{}>

// CHECK-LABEL: @sum
// CHECK-NEXT: %a = ringloom.ckks.multiply
// CHECK-NEXT: %b = ringloom.ckks.multiply
// CHECK-NEXT: %[[AB:.*]] = ringloom.ckks.subtract(%a, %b)
// CHECK-NEXT: %c = ringloom.ckks.multiply
// CHECK-NEXT: %[[ABC:.*]] = ringloom.ckks.add(%[[AB]], %c)
// CHECK-NEXT: %[[LINEAR:.*]] = ringloom.ckks.relinearize(%[[ABC]])
// CHECK-NEXT: %[[LOW:.*]] = ringloom.ckks.rescale(%[[LINEAR]])
// CHECK-NEXT: ringloom.ckks.add(%x, %[[LOW]])
// CHECK-NEXT: func.return
func.func @sum(%x: !e, %y: !e) -> !e {
  %a = ringloom.ckks.multiply(%x, %x) : !e
  %ax = ringloom.ckks.add(%a, %x) : !e
  %b = ringloom.ckks.multiply(%x, %y) : !e
  %axb = ringloom.ckks.subtract(%ax, %b) : !e
  %c = ringloom.ckks.multiply(%y, %y) : !e
  %z = ringloom.ckks.add(%axb, %c) : !e
  func.return %z : !e
}

// A product with another use keeps its own, and a conditional rescale stays.
// CHECK-LABEL: @stays
// CHECK-COUNT-4: ringloom.ckks.rescale
func.func @stays(%x: !e, %p: !p) -> (!e, !e, !e) {
  %a = ringloom.ckks.multiply(%x, %x) : !e
  %b = ringloom.ckks.multiply(%x, %x) : !e
  %c = ringloom.ckks.multiply_plaintext(%x, %p) : !e
  %d = ringloom.ckks.multiply_plaintext(%x, %p) : !e
  %y = ringloom.ckks.add(%a, %b) : !e
  %z = ringloom.ckks.add(%c, %d) : !e
  func.return %a, %y, %z : !e, !e, !e
}

// Nothing sinks into a loop.
// CHECK-LABEL: @loop
// CHECK-COUNT-2: ringloom.ckks.rescale
// CHECK: scf.for
func.func @loop(%x: !e, %n: index) -> !e {
  %a = ringloom.ckks.multiply(%x, %x) : !e
  %b = ringloom.ckks.multiply(%x, %x) : !e
  %z = scf.for %i = %n to %n step %n iter_args(%v = %x) -> (!e) {
    %sum = ringloom.ckks.add(%a, %b) : !e
    scf.yield %sum : !e
  }
  func.return %z : !e
}
