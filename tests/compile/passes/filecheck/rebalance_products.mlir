// RUN: ringloom opt %s -p rebalance-products | filecheck %s
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>

// CHECK-LABEL: @power
// CHECK-NEXT: %[[SQUARE:.*]] = ringloom.semantic.multiply(%x, %x)
// CHECK-NEXT: ringloom.semantic.multiply(%[[SQUARE]], %[[SQUARE]])
// CHECK-NEXT: func.return
func.func @power(%x: !e) -> !e {
  %a = ringloom.semantic.multiply(%x, %x) : !e
  %b = ringloom.semantic.multiply(%a, %x) : !e
  %c = ringloom.semantic.multiply(%b, %x) : !e
  func.return %c : !e
}

// The deepest factor comes last.
// CHECK-LABEL: @uneven
// CHECK: %[[SHALLOW:.*]] = ringloom.logical.multiply(%y, %w)
// CHECK-NEXT: ringloom.logical.multiply(%[[SHALLOW]], %deep)
func.func @uneven(%x: !e, %y: !e, %w: !m) -> !e {
  %deep = ringloom.logical.polynomial(%x) {coefficients = [0.0, 0.0, 0.0, 1.0]} : !e
  %a = ringloom.logical.multiply(%deep, %y) : !e
  %b = ringloom.logical.multiply(%w, %a) : !e
  func.return %b : !e
}
