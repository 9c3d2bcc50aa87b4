// RUN: ringloom opt %s -p 'unroll-loops{budget=4}' | filecheck %s
!e = !ringloom.encrypted<{}>

// CHECK: %[[ONE:.*]] = arith.constant 1 : index
// CHECK: arith.constant 1 : index
// CHECK-NEXT: "x.step"(%x,
// CHECK-NEXT: arith.constant 4 : index
// CHECK-NEXT: %[[LAST:.*]] = "x.step"
// CHECK-NEXT: scf.for {{.*}} iter_args(%u = %[[LAST]])
func.func @main(%x: !e) -> !e {
  %one = arith.constant 1 : index
  %three = arith.constant 3 : index
  %seven = arith.constant 7 : index
  %short = scf.for %i = %one to %seven step %three iter_args(%v = %x) -> (!e) {
    %next = "x.step"(%v, %i) : (!e, index) -> !e
    scf.yield %next : !e
  }
  %long = scf.for %j = %one to %seven step %one iter_args(%u = %short) -> (!e) {
    %next = "x.step"(%u, %j) : (!e, index) -> !e
    scf.yield %next : !e
  }
  func.return %long : !e
}
