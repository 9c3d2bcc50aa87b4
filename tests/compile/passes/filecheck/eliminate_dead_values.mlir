// RUN: ringloom opt %s -p eliminate-dead-values | filecheck %s
!e = !ringloom.encrypted<{}>

// CHECK-LABEL: @effects
// CHECK-NEXT: "x.unknown"
// CHECK-NEXT: ringloom.memory.transfer
// CHECK-NEXT: %needed = ringloom.ckks.negate
// CHECK-NEXT: scf.if
// CHECK-NEXT: "x.unknown"(%needed)
// CHECK-NEXT: scf.yield
// CHECK-NEXT: }
// CHECK-NEXT: func.call @noisy
// CHECK-NEXT: func.return
func.func @effects(%x: !e, %c: i1) {
  %a = ringloom.ckks.negate(%x) : !e
  %b = ringloom.ckks.add(%a, %a) : !e
  %copy = ringloom.memory.copy(%b) : !e
  %kept = "x.unknown"() : () -> !e
  %moved = ringloom.memory.transfer(%x) {device = "cpu"} : !e
  %needed = ringloom.ckks.negate(%x) : !e
  scf.if %c {
    %dead = ringloom.ckks.negate(%needed) : !e
    "x.unknown"(%needed) : (!e) -> ()
    scf.yield
  }
  %quiet = func.call @quiet(%x) : (!e) -> !e
  func.call @noisy() : () -> ()
  func.return
}

// CHECK-NOT: @quiet
func.func private @quiet(%x: !e) -> !e {
  func.return %x : !e
}

// CHECK: func.func private @noisy
func.func private @noisy() {
  "x.unknown"() : () -> ()
  func.return
}

// A carried value that only feeds itself is dead.
// CHECK-LABEL: @circle
// CHECK-NEXT: iter_args(%live = %x) ->
// CHECK-NEXT: ringloom.ckks.negate(%live)
// CHECK-NEXT: scf.yield
func.func @circle(%x: !e, %n: index) -> !e {
  %start = ringloom.ckks.conjugate(%x) : !e
  %a, %b = scf.for %i = %n to %n step %n iter_args(%dead = %start, %live = %x) -> (!e, !e) {
    %again = ringloom.ckks.add(%dead, %live) : !e
    %next = ringloom.ckks.negate(%live) : !e
    scf.yield %again, %next : !e, !e
  }
  func.return %b : !e
}
