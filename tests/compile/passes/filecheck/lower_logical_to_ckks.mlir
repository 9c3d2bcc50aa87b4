// RUN: ringloom opt %s -p lower-logical-to-ckks | filecheck %s
!e = !ringloom.encrypted<{}>
!m = !ringloom.message<{}>
!p = !ringloom.plaintext<{}>

// CHECK: ringloom.ckks.multiply(%x, %x) {ringloom.scheduling_obligations = ["relinearization", "rescale"]}
// CHECK-NEXT: ringloom.ckks.multiply_plaintext(%x, %p) {ringloom.scheduling_obligations = ["rescale"]}
// CHECK-NEXT: ringloom.ckks.add_plaintext(%x, %p) :
// CHECK-NEXT: ringloom.logical.add(%x, %w)
// CHECK-NEXT: ringloom.ckks.polynomial(%x) {coefficients = [0.0, 0.5]}
func.func @main(%x: !e, %w: !m, %p: !p) {
  %a = ringloom.logical.multiply(%x, %x) : !e
  %b = ringloom.logical.multiply(%x, %p) : !e
  %c = ringloom.logical.add(%x, %p) : !e
  %unprepared = ringloom.logical.add(%x, %w) : !e
  %d = ringloom.logical.polynomial(%x) {coefficients = [0.0, 0.5]} : !e
  func.return
}
