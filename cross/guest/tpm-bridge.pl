#!/usr/bin/perl
# Gives the guest a real /dev/tpmrm0 through Linux's tpm_vtpm_proxy, and passes its commands on to swtpm at the
# address in the first argument. Debian's ARM kernels have no driver for QEMU's own TPM.
use strict;
use IO::Socket::INET;

my ($new_device, $is_tpm2, $set_locality) = (0xc014a100, 1, 0x20001000);

my $swtpm = IO::Socket::INET->new($ARGV[0]) or die "cannot reach swtpm: $!";
open my $control, '+<', '/dev/vtpmx' or die "cannot open /dev/vtpmx: $!";
my $request = pack 'L5', $is_tpm2, 0, 0, 0, 0;
ioctl $control, $new_device, $request or die "cannot make a TPM: $!";
open my $kernel, '+<&=', (unpack 'L5', $request)[2] or die "cannot take its descriptor: $!";

while (sysread $kernel, my $command, 4096) {
    my $reply = '';
    if (unpack('x6 N', $command) == $set_locality) {
        $reply = pack 'n N N', 0x8001, 10, 0;
    } else {
        syswrite $swtpm, $command;
        until (length $reply >= 10 && length $reply >= unpack 'x2 N', $reply) {
            sysread $swtpm, $reply, 4096, length $reply or die 'swtpm has gone';
        }
    }
    syswrite $kernel, $reply;
}
