// RUN: ringloom opt %s -p 'inline-calls{budget=0}' | filecheck %s
!e = !ringloom.encrypted<{}>

// CHECK-LABEL: @main
// CHECK-NEXT: ringloom.ckks.conjugate
// CHECK-NEXT: ringloom.ckks.conjugate
// CHECK-COUNT-3: func.call @thrice
// CHECK-NEXT: func.call @recursive
func.func @main(%x: !e) -> !e {
  %a = func.call @once(%x) : (!e) -> !e
  %b = func.call @thrice(%a) : (!e) -> !e
  %c = func.call @thrice(%b) : (!e) -> !e
  %d = func.call @thrice(%c) : (!e) -> !e
  %z = func.call @recursive(%d) : (!e) -> !e
  func.return %z : !e
}

func.func private @once(%x: !e) -> !e {
  %a = ringloom.ckks.conjugate(%x) : !e
  %b = ringloom.ckks.conjugate(%a) : !e
  func.return %b : !e
}

func.func private @thrice(%x: !e) -> !e {
  %a = ringloom.ckks.negate(%x) : !e
  %b = ringloom.ckks.negate(%a) : !e
  func.return %b : !e
}

func.func private @recursive(%x: !e) -> !e {
  %a = func.call @recursive(%x) : (!e) -> !e
  func.return %a : !e
}
