# Takes frames apart, spoils them, and stores them with checksums that hold. docs/design.md has
# the format.
#
# A tree is a string of bytes, or [KIND, TREES...]. The kind says what goes before the parts:
# 'sized' their length, 'counted' their number, and any other nothing. So a tree that has been
# mutated still gets past the decoder's first checks.
package Frames;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Storable qw(dclone);

our @EXPORT = qw(parse_frame bytes_of mutate scramble pack_block unpack_block checksum);

my @crc_table = map {
	my $crc = $_;
	$crc = $crc >> 1 ^ ($crc & 1 ? 0x82F63B78 : 0) for 1 .. 8;
	$crc;
} 0 .. 255;

# CRC-32C, as a signed number.
sub checksum
{
	my ($bytes) = @_;
	my $crc = 0xFFFFFFFF;

	$crc = $crc >> 8 ^ $crc_table[ ($crc ^ $_) & 255 ] for unpack 'C*', $bytes;
	return unpack 'l', pack 'L', $crc ^ 0xFFFFFFFF;
}

# An LZ4 block that compresses nothing.
sub pack_block
{
	my ($raw) = @_;
	my $rest = length($raw) - 15;

	return chr(length($raw) << 4) . $raw if $rest < 0;
	return "\xF0" . "\xFF" x ($rest / 255) . chr($rest % 255) . $raw;
}

# What is being read
my $input;

sub take { my ($size) = @_; return substr $input, 0, $size, '' }

sub take_run_length
{
	my ($length) = @_;
	my $more = $length == 15 ? 255 : 0;

	$length += $more = ord take(1) while $more == 255;
	return $length;
}

sub unpack_block
{
	($input) = @_;
	my $raw = '';

	while (1)
	{
		my $token = ord take(1);

		$raw .= take(take_run_length($token >> 4));
		last if $input eq '';
		my $offset = unpack 'v', take(2);
		$raw .= substr $raw, -$offset, 1 for 1 .. take_run_length($token & 15) + 4;
	}
	return $raw;
}

sub counted
{
	my ($read) = @_;
	return [ 'counted', map { $read->() } 1 .. unpack 'N', take(4) ];
}

sub sized
{
	my ($read) = @_;
	my $size = unpack 'N', take(4);
	my $end = length($input) - $size;
	my @parts;

	push @parts, $read ? $read->() : take($size) while length $input > $end;
	return [ 'sized', @parts ];
}

sub column
{
	return [ 'column', sized(), take(4), sized(), map { take($_) } 4, 4, 1, 1, 1 ];
}

sub article
{
	return [ 'article', map { take($_) } 4, 8, 8 ];
}

sub shape { return (take(4), counted(\&article), sized(), take(1), counted(\&column)) }

sub value { return [ 'value', unpack('l>', $input) < 0 ? take(4) : sized() ] }

sub change
{
	my @head = map { take($_) } 1, 4, 1;
	my $flags = ord $head[2];
	my $rows = ($flags & 1) + ($head[0] =~ /[IU]/ ? 1 : 0);

	return [
		'change', @head,
		take(($flags & 2 ? 4 : 0) + ($flags & 8 ? 8 : 0)), map { sized(\&value) } 1 .. $rows
	];
}

sub manifest
{
	return (
		take(8), take(4), take(8),
		counted(sub { [ 'undone', take(8), take(8) ] }),
		counted(sub { [ 'count', take(4), take(8) ] }));
}

sub transaction
{
	my @head = map { take($_) } 8, 8, 8, 1;
	my $flags = ord $head[3];

	return [
		'transaction', @head,
		sized($flags & 1 ? \&manifest : \&change), take($flags & 2 ? 8 : 0)
	];
}

# Returns ['frame', SHAPES, TRANSACTIONS...].
sub parse_frame
{
	($input) = @_;
	my @parts = counted(sub { sized(\&shape) });

	push @parts, transaction() while $input ne '';
	return [ 'frame', @parts ];
}

sub bytes_of
{
	my ($tree) = @_;
	return $tree unless ref $tree;
	my ($kind, @parts) = @$tree;
	my $bytes = join '', map { bytes_of($_) } @parts;

	return pack('N', length $bytes) . $bytes if $kind eq 'sized';
	return pack('N', scalar @parts) . $bytes if $kind eq 'counted';
	return $bytes;
}

sub any { my @choices = @_; return $choices[ rand @choices ] }

# Returns the bytes with one fault. The small numbers are also the OIDs of records and of types.
sub scramble
{
	my ($bytes) = @_;
	my $at = int rand length $bytes;
	my $number = pack 'l>',
	  any(0, 1, 2, 16, 17, 20, 23, 25, 1601, 1700, 3802, -1, -2, -2**31, 2**31 - 1);

	return $number if length $bytes == 4 && rand() < 0.7;
	return any(chr rand 256, qw(k w n), "\0") if length $bytes <= 1;
	substr $bytes, $at, any(1, 1, 4, 0, length $bytes), any(chr rand 256, $number, '');
	return $bytes;
}

# Gives a change another operation and other flags, and the fields that go with them.
sub recast
{
	my ($change) = @_;
	my ($operation, $flags) = (any(qw(I U D T X)), int rand 64);
	my @rows = grep { ref } @$change;

	splice @$change, 1, @$change, $operation, $change->[2] // '', chr $flags,
	  ($flags & 2 ? pack 'N', rand 3 : '') . ($flags & 8 ? pack 'q>', any(1, -1, 2**62) : ''),
	  map { dclone(any(@rows, ['sized'])) } 1 .. ($flags & 1) + ($operation =~ /[IU]/ ? 1 : 0);
	return;
}

sub mutate_node
{
	my ($node) = @_;
	my $at = 1 + int rand $#$node;
	my $part = $node->[$at] // '';

	return recast($node) if $node->[0] eq 'change' && rand() < 0.7;
	return $node->[1] = pack 'l>', any(-1, -2, 0) if $node->[0] eq 'value';
	return $node->[$at] = scramble($part) unless ref $part;
	return splice @$node, 1 if rand() < 0.3;
	return splice @$node, $at, 1, ($part) x any(0, 2);
}

sub nodes_of
{
	my ($tree) = @_;
	return ref $tree ? ($tree, map { nodes_of($_) } @$tree) : ();
}

# Returns the bytes of a tree with a few faults, none of them directly in a node of the given kinds.
sub mutate
{
	my ($tree, @spared) = @_;
	my $copy = dclone($tree);
	my %by_kind;

	push @{ $by_kind{ $_->[0] } }, $_ for nodes_of($copy);
	delete @by_kind{@spared};
	mutate_node(any(@{ $by_kind{ any(sort(keys %by_kind), ('sized') x 3) } })) for 0 .. rand 2;
	return bytes_of($copy);
}

1;
