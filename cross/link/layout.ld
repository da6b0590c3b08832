/* The kernel maps a program 64 KiB or more at a time, so code that a box seldom runs costs it memory
   unless it lies together. This adds to the linker's default layout. The patterns are parts of
   mangled Rust paths, where each name follows its length. */
SECTIONS {
    .text.cluster : {
        *(.text.*7cluster* .text.*3cli5token* .text.*3cli5fleet* .text.*3cli5trust* .text.*3cli5admin*)
        *(.text.*3cli10controller* .text.*3cli11signing_key*)
    }
    .text.commands : {
        *(.text.*6doctor* .text.*9discovery* .text.*3cli4join* .text.*3cli6attend* .text.*3cli6status*)
        *(.text.*3cli10credential* .text.*3cli5reset* .text.*12clap_builder6output* .text.*12clap_builder5error*)
    }
    .text.optional : {
        *(.text.*5proxy* .text.*7webhook* .text.*8webhooks* .text.*6tunnel* .text.*7metrics* .text.*8presence4node*)
        *(.text.*6rustls6client5tls12* .text.*4ring3rsa7keypair* .text.*13async_process*)
    }
} INSERT AFTER .text;
