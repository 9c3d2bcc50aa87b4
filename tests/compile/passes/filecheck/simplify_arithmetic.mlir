// RUN: ringloom opt %s -p simplify-arithmetic,eliminate-dead-values | filecheck %s
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>
!s = !ringloom.message<{role = "static"}>
!p = !ringloom.plaintext<{}>

// CHECK-LABEL: @identities
// CHECK-NEXT: ringloom.semantic.subtract(%y, %x)
// CHECK-NEXT: func.return
func.func @identities(%x: !e, %y: !e) -> !e {
  %zero = ringloom.constant() {ringloom.literal = "0"} : !s
  %quarter = ringloom.constant() {ringloom.literal = "0.25"} : !s
  %minus_four = ringloom.constant() {ringloom.literal = "-4"} : !s
  %a = ringloom.semantic.add(%zero, %x) : !e
  %b = ringloom.semantic.multiply(%a, %quarter) : !e
  %c = ringloom.semantic.multiply(%minus_four, %b) : !e
  %z = ringloom.semantic.add(%c, %y) : !e
  func.return %z : !e
}

// CHECK-LABEL: @factor
// CHECK-NEXT: %[[SUM:.*]] = ringloom.logical.add(%x, %y)
// CHECK-NEXT: ringloom.logical.multiply(%[[SUM]], %w)
func.func @factor(%x: !e, %y: !e, %w: !m) -> !e {
  %a = ringloom.logical.multiply(%w, %x) : !e
  %b = ringloom.logical.multiply(%y, %w) : !e
  %z = ringloom.logical.add(%a, %b) : !e
  func.return %z : !e
}

// This product with one sets the scale that the rescale divides.
// CHECK-LABEL: @scales
// CHECK: ringloom.ckks.multiply_plaintext(%x,
// CHECK-NEXT: ringloom.ckks.rescale
func.func @scales(%x: !e) -> !e {
  %one = ringloom.constant() {ringloom.literal = "1"} : !s
  %p = ringloom.ckks.encode(%one) : !p
  %a = ringloom.ckks.negate(%x) : !e
  %b = ringloom.ckks.negate(%a) : !e
  %c = ringloom.ckks.multiply_plaintext(%b, %p) : !e
  %z = ringloom.ckks.rescale(%c) {condition = "always"} : !e
  func.return %z : !e
}
