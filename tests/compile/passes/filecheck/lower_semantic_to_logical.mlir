// RUN: ringloom opt %s -p lower-semantic-to-logical | filecheck %s
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>

// CHECK-LABEL: @main
// CHECK-NEXT: %public = torch.call(%w) {{.*}}target = "_operator.mul"
// CHECK-NEXT: %mixed = ringloom.logical.subtract(%public, %x) {note = 1} : !ringloom.encrypted<{mine = 7}>
// CHECK-NEXT: %full = ringloom.logical.rotate(%x) {shift = -1}
// CHECK-NEXT: %across = ringloom.semantic.roll(%x)
// CHECK: ringloom.logical.rotate(%x) {shift = 2}
// CHECK: ringloom.logical.rotate(%x) {shift = -3}
// CHECK: %short = ringloom.logical.add
func.func @main(%x: !e, %w: !m) {
  %public = ringloom.semantic.multiply(%w, %w) : !m
  %mixed = ringloom.semantic.subtract(%public, %x) {note = 1} : !ringloom.encrypted<{mine = 7}>
  %full = ringloom.semantic.roll(%x) {shift = -1} : !e
  %across = ringloom.semantic.roll(%x) {shift = 1, dimension = 0} : !e
  %short = ringloom.semantic.roll(%x) {shift = 7, slots = 5} : !e
  func.return
}
