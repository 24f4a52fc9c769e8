# The reference agrees with the catalog, and the manual names and links only what exists.
use strict;
use warnings FATAL => 'all';

use File::Basename;
use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my $db = Replicate::Database->create(start_publisher(), 'reference');
$db->sql('CREATE EXTENSION replicate');

my %pages = map { $_ => slurp_file($_) } 'README.md', glob 'docs/*.md docs/*/*.md';
my $reference = $pages{'docs/reference.md'};

# Runs a query of two columns, and returns the second by the first.
sub catalog
{
	my ($query) = @_;
	return map { split /\|/, $_, 2 } split /\n/, $db->sql($query);
}

# One cell, counted from 0, of each row of the tables under a heading or with a first column.
sub cells
{
	my ($start, $column) = @_;
	my @rows = map { split /\n/ } $reference =~ /^$start.*?^\|---[^\n]*\n(.*?)\n(?:\n|\z)/msg;

	return map { (split / \| /, s/^\| //r)[$column] } @rows;
}

sub names
{
	my (@cells) = @_;
	return map { /`([^`]+)`/g } @cells;
}

sub column_set
{
	my (@cells) = @_;
	return join ' ', sort(names(@cells));
}

my %functions = catalog(
	q{SELECT proname, format('%s(%s) RETURNS %s', proname, pg_get_function_arguments(oid),
	                         pg_get_function_result(oid))
	    FROM pg_proc
	   WHERE pronamespace = 'replicate'::regnamespace AND obj_description(oid, 'pg_proc') IS NOT NULL}
);
for (values %functions)
{
	s/'00:00:0?(\d+)'/'$1 s'/g;
	s/'00:0?(\d+):00'/'$1 min'/g;
	s/::\w+(\[\])?| RETURNS void//g;
	s/ DEFAULT / => /g;
	s/\binteger\b/int/g;
	s/timestamp with time zone/timestamptz/g;
	s/TABLE\(/TABLE (/;
}
my @signatures = map { split /\n(?=\w)/ } $reference =~ /^```text\n(.*?)\n```/msg;
is_deeply({ map { /^(\w+)/ => s/\s+/ /gr } @signatures },
	\%functions,
	'the functions with a comment are listed, with their arguments, defaults and results');
is_deeply(
	[ sort(names(cells('\| Function \|', 0))) ],
	[ sort keys %functions ],
	'each is explained');

my $prose = $reference =~ s/^```.*?^```//msgr;
is_deeply([ grep { $prose !~ /`$_`/ } map { /(\w+) \S+ =>/g } @signatures ],
	[], 'and so is each optional argument');
is_deeply(
	[
		grep { "@signatures" !~ /\b$_ \S+ =>|[( ]$_ text/ }
		  names(cells('\| (?:Option|Argument) \|', 0))
	],
	[],
	'no other is');

my %views = catalog(
	q{SELECT relname, string_agg(attname, ' ' ORDER BY attname)
	    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
	   WHERE relnamespace = 'replicate'::regnamespace AND obj_description(c.oid, 'pg_class') IS NOT NULL
	   GROUP BY 1});
my %listed = map { $_ => column_set(cells("### $_\n", 0)) } $reference =~ /^### ([a-z_]+)$/mg;
@listed{ names(cells('\| View \|', 0)) } = map { column_set($_) } cells('\| View \|', 1);
is_deeply(\%listed, \%views, 'the views with a comment are listed, with their columns');
is( $db->sql(
		q{SELECT relname FROM pg_class
		   WHERE relnamespace = 'replicate'::regnamespace AND relkind = 'v'
		     AND has_table_privilege('pg_monitor', oid, 'SELECT') AND obj_description(oid, 'pg_class') IS NULL}
	),
	'',
	'each view that is open to monitoring has one');

my %settings =
  catalog(q{SELECT name, current_setting(name) FROM pg_settings WHERE name LIKE 'replicate.%'});
my %defaults;
@defaults{ names(cells('\| Setting \|', 0)) } = names(cells('\| Setting \|', 1));
is_deeply(\%defaults, \%settings, 'the settings are listed, with their defaults');

my %objects = catalog(
	q{SELECT proname, 1 FROM pg_proc WHERE pronamespace = 'replicate'::regnamespace
	  UNION SELECT relname, 1 FROM pg_class WHERE relnamespace = 'replicate'::regnamespace});

sub anchors
{
	my ($page) = @_;
	return map { lc =~ s/[^\w -]//gr =~ s/ /-/gr } slurp_file($page) =~ /^#+ (.*)/mg;
}

sub resolves
{
	my ($page, $link) = @_;
	my ($file, $anchor) = split /#/, $link;

	$file = $file eq '' ? $page : dirname($page) . "/$file";
	return -e $file && (!defined $anchor || grep { $_ eq $anchor } anchors($file));
}

my $tests = join '', map { slurp_file($_) } glob 'test/t/*.pl test/lib/Replicate/*.pm';
my (@broken, @unknown, @untested, @unlisted);
for my $page (sort keys %pages)
{
	my $text = $pages{$page};

	push @broken, map { "$page: $_" }
	  grep { !/^https?:/ && !resolves($page, $_) } $text =~ /\]\(([^)\s]+)\)/g;
	push @unlisted, $page if $page ne 'README.md' && $pages{'README.md'} !~ /\(\Q$page\E\)/;
	push @untested, $page if $text =~ /```sql/ && $tests !~ /'\Q$page\E'/;
	next if $page =~ /design|development/;

	# Calls must be of the interface. The subscriber's records are no part of the extension.
	push @unknown, map { "$page: $_" } (grep { !$functions{$_} } $text =~ /\breplicate\.(\w+)\(/g),
	  grep { !$objects{$_} && !exists $settings{"replicate.$_"} && !/^subscriber_/ }
	  $text =~ /\breplicate\.(\w+)/g;
}
push @unknown, grep { !$functions{$_} } $pages{'docs/migrating.md'} =~ /`([a-z_]+)\(\)`/g;
is_deeply(\@broken, [], 'links lead to a page and a heading');
is_deeply(\@unlisted, [], 'the README lists every page');
is_deeply(\@untested, [], 'each page with SQL is read by a test');
is_deeply(\@unknown, [], 'the pages name nothing that does not exist');

done_testing();
