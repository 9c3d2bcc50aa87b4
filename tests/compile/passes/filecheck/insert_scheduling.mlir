// RUN: ringloom opt %s -p insert-relinearization,insert-rescale | filecheck %s
!e = !ringloom.encrypted<{}>
!p = !ringloom.plaintext<{}>

// CHECK-LABEL: @owed
// CHECK-NEXT: ringloom.ckks.multiply(%x, %x) {ringloom.scheduling_obligations = ["other"]}
// CHECK-NEXT: %relinearized = ringloom.ckks.relinearize(%a)
// CHECK-NEXT: %rescaled = ringloom.ckks.rescale(%relinearized) {condition = "always"}
// CHECK-NEXT: %b = ringloom.ckks.multiply_plaintext(%rescaled, %p) :
// CHECK-NEXT: ringloom.ckks.rescale(%b, %p) {condition = "plaintext_scale_not_one"}
func.func @owed(%x: !e, %p: !p) -> !e {
  %a = ringloom.ckks.multiply(%x, %x) {ringloom.scheduling_obligations = ["rescale", "other", "relinearization"]} : !e
  %b = ringloom.ckks.multiply_plaintext(%a, %p) : !e
  func.return %b : !e
}

// The author's own schedule stays.
// CHECK-LABEL: @scheduled
// CHECK-NEXT: ringloom.ckks.multiply
// CHECK-NEXT: ringloom.ckks.add
// CHECK-NEXT: ringloom.ckks.rescale
// CHECK-NEXT: ringloom.ckks.relinearize
// CHECK-NEXT: func.return
func.func @scheduled(%x: !e) -> !e {
  %a = ringloom.ckks.multiply(%x, %x) : !e
  %b = ringloom.ckks.add(%a, %a) : !e
  %c = ringloom.ckks.rescale(%b) {condition = "always"} : !e
  %d = ringloom.ckks.relinearize(%c) : !e
  func.return %d : !e
}
