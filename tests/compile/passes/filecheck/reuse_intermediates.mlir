// RUN: ringloom opt %s -p reuse-intermediates | filecheck %s
!e = !ringloom.encrypted<{}>

// CHECK-LABEL: @commutes
// CHECK-NEXT: %a = ringloom.ckks.add(%x, %y)
// CHECK-NEXT: %c = ringloom.ckks.subtract(%x, %y)
// CHECK-NEXT: %d = ringloom.ckks.subtract(%y, %x)
// CHECK-NEXT: ringloom.ckks.multiply(%a, %a)
func.func @commutes(%x: !e, %y: !e) -> !e {
  %a = ringloom.ckks.add(%x, %y) : !e
  %b = ringloom.ckks.add(%y, %x) : !e
  %c = ringloom.ckks.subtract(%x, %y) : !e
  %d = ringloom.ckks.subtract(%y, %x) : !e
  %z = ringloom.ckks.multiply(%a, %b) : !e
  func.return %z : !e
}

// The caller gets two values with storage of their own, also through a cast.
// CHECK-LABEL: @returned
// CHECK-COUNT-2: ringloom.ckks.negate
// CHECK-COUNT-2: ringloom.memory.copy
func.func @returned(%x: !e) -> (!e, !e, !e) {
  %a = ringloom.ckks.negate(%x) : !e
  %b = ringloom.ckks.negate(%x) : !e
  %view = ringloom.cast(%b) : !e
  %c = ringloom.memory.copy(%x) : !e
  %d = ringloom.memory.copy(%x) : !e
  %sum = ringloom.ckks.add(%c, %d) : !e
  func.return %a, %view, %sum : !e, !e, !e
}

// CHECK-LABEL: @written
// CHECK-NEXT: %a = ringloom.ckks.negate(%x)
// CHECK-NEXT: %target = ringloom.ckks.negate(%x)
// CHECK-NEXT: "x.write"(%target)
// CHECK-NEXT: "x.write"(%x)
// CHECK-NEXT: %later = ringloom.ckks.negate(%x)
// CHECK-NEXT: ringloom.ckks.add(%a, %later)
func.func @written(%x: !e) -> !e {
  %a = ringloom.ckks.negate(%x) : !e
  %target = ringloom.ckks.negate(%x) : !e
  "x.write"(%target) : (!e) -> ()
  "x.write"(%x) : (!e) -> ()
  %later = ringloom.ckks.negate(%x) : !e
  %z = ringloom.ckks.add(%a, %later) : !e
  func.return %z : !e
}
