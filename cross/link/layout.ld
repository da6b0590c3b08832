/* The kernel maps a program 64 KiB at a time, so code that a box never runs costs it memory unless it
   lies together. This adds to the linker's default layout. The patterns are parts of mangled Rust
   paths, in which each name follows its length, and the first that matches wins. */
SECTIONS {
    /* Equal functions are merged, so these may serve the daemon whichever type they are named after. */
    .text.shared : {
        *(.text.*3ptr13drop_in_place* .text.*5alloc7raw_vec* .text._RNv*5alloc3vec*3Vec*)
    }
    .text.optional : {
        *(.text.*7handoff5proxy* .text.*7webhook* .text.*7handoff6tokens* .text.*6daemon5extra*)
        *(.text.*8presence4node* .text.*3api4node* .text.*9transport6tunnel* .text.*6keylet7metrics*)
        *(.text.*6rustls6client5tls12* .text.*4ring3rsa7keypair* .text.*6webpki3crl*)
    }
    .text.commands : {
        *(.text.*6doctor* .text.*4join9discovery* .text.*3cli4join* .text.*3cli6attend* .text.*3cli6status*)
        *(.text.*3cli10credential* .text.*3cli5reset* .text.*3cli5proxy*)
        *(.text.*6output13help_template* .text.*12clap_builder5error* .text.*6strsim*)
        *libunwind.a:*(.text .text.*)
    }
    .text.cluster : {
        *(.text.*6keylet7cluster* .text.*_7cluster* .text.*3api4rbac* .text.*3api8approval* .text.*3pki9submitted*)
        *(.text.*3api15bootstrap_token* .text.*3cli5admin* .text.*3cli7cluster* .text.*3cli10controller*)
        *(.text.*3cli5fleet* .text.*3cli11signing_key* .text.*3cli5token* .text.*3cli5trust*)
    }
} INSERT AFTER .text;
