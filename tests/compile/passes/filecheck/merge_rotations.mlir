// RUN: ringloom opt %s -p merge-rotations --config 'log_n=5 max_depth=1 security=none' | filecheck %s
!e = !ringloom.encrypted<{}>

// CHECK-LABEL: @main
// CHECK-NEXT: %[[SUM:.*]] = ringloom.ckks.add(%x, %y)
// CHECK-NEXT: %[[TURNED:.*]] = ringloom.ckks.rotate(%[[SUM]]) {shift = 3}
// CHECK-NEXT: ringloom.ckks.multiply(%[[TURNED]], %x)
func.func @main(%x: !e, %y: !e) -> !e {
  %a = ringloom.ckks.rotate(%x) {shift = 1} : !e
  %b = ringloom.ckks.rotate(%a) {shift = 2} : !e
  %c = ringloom.ckks.rotate(%y) {shift = 3} : !e
  %sum = ringloom.ckks.add(%b, %c) : !e
  %around = ringloom.ckks.rotate(%x) {shift = 16} : !e
  %z = ringloom.ckks.multiply(%sum, %around) : !e
  func.return %z : !e
}

// CHECK-LABEL: @axes
// CHECK-COUNT-2: ringloom.semantic.roll
func.func @axes(%x: !e) -> !e {
  %a = ringloom.semantic.roll(%x) {shift = 1, dimension = 0} : !e
  %b = ringloom.semantic.roll(%a) {shift = 1, dimension = -1} : !e
  func.return %b : !e
}
