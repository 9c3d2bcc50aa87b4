// RUN: ringloom opt %s -p insert-multiply-ntt-transitions | filecheck %s
!e = !ringloom.encrypted<{}>

// CHECK: %c = ringloom.ckks.from_ntt(%x)
// CHECK-NEXT: %[[C:.*]] = ringloom.ckks.to_ntt(%c)
// CHECK-NEXT: ringloom.logical.multiply(%[[C]], %[[C]])
// CHECK-NEXT: ringloom.logical.multiply(%x, %x)
func.func @main(%x: !e) {
  %c = ringloom.ckks.from_ntt(%x) : !e
  %a = ringloom.logical.multiply(%c, %c) : !e
  %b = ringloom.logical.multiply(%x, %x) : !e
  func.return
}
