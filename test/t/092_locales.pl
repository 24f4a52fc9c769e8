# A subscriber with another encoding, collation and time zone.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Drift;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher('publisher', "timezone = 'Asia/Tokyo'", "datestyle = 'SQL, DMY'");
my $subscriber =
  start_subscriber('subscriber', "timezone = 'America/Lima'", "datestyle = 'German'");
my $has_icu =
  $subscriber->safe_psql('postgres', "SELECT count(*) FROM pg_collation WHERE collprovider = 'i'");

# Like scenario(), with options for CREATE DATABASE on either side.
sub unlike_pair
{
	my ($name, $here, $there, $schema) = @_;
	my ($pub, $sub) = map { Replicate::Database->new($_, $name) } $publisher, $subscriber;

	$publisher->safe_psql('postgres', "CREATE DATABASE $name TEMPLATE template0 $here");
	$subscriber->safe_psql('postgres', "CREATE DATABASE $name TEMPLATE template0 $there");
	$pub->sql("$schema; CREATE EXTENSION replicate");
	$pub->call('create_publication', 'p', '{}');
	return ($pub, $sub);
}

local $ENV{PGCLIENTENCODING} = 'UTF8';

my $schema = q{
	CREATE TYPE "Größe" AS ENUM ('groß', 'klein');
	CREATE TABLE "Stück" (name text PRIMARY KEY, "größe" "Größe", tags text[], doc jsonb, at timestamptz, day date);
	INSERT INTO "Stück" SELECT n, 'groß', ARRAY[n], jsonb_build_object('é', n), '2020-02-01 12:00', '2020-02-01'
	  FROM unnest('{a,B,é,Z,ü,ø}'::text[]) n;
	CREATE TABLE keyless AS TABLE "Stück"};
my $icu = $has_icu ? "LOCALE_PROVIDER icu ICU_LOCALE 'de'" : '';

for my $case ([ narrower => '', "ENCODING LATIN1 $icu" ], [ wider => "ENCODING LATIN1 $icu", '' ])
{
	my ($name, @options) = @$case;
	my ($pub, $sub) = unlike_pair($name, @options, $schema);
	my $filter = "name > 'a' AND name <> 'ü' AND at < '2020-02-01 12:30'";
	my %expected = (
		'"Stück"' => qq{"Stück" WHERE name > 'a' AND name <> 'ü' AND at < '2020-02-01 03:30+00'},
		'"Kopie ä"' => 'keyless');

	add_article($pub, '"Stück"', row_filter => $filter);
	add_article($pub, 'keyless', target => '"Kopie ä"');
	$pub->subscribe($sub);
	delivers($pub, $sub, "$name: the first copy", %expected);
	$pub->sql(
		qq{UPDATE $_ SET name = name || 'ß', tags = tags || '{Å}', day = day + 1 WHERE name <> 'ø';
		   DELETE FROM $_ WHERE name = 'éß';
		   ALTER TABLE $_ ADD "später" timestamptz DEFAULT '03/02/2020 10:00', ADD ort text DEFAULT 'Köln';
		   ALTER TABLE $_ ALTER day TYPE timestamptz}) for '"Stück"', 'keyless';
	delivers($pub, $sub, "$name: the stream and DDL", %expected);
	$sub->sql(
		q{UPDATE "Stück" SET ort = 'Kòln' WHERE name = 'ø'; DELETE FROM "Kopie ä" WHERE name = 'üß'}
	);
	is(resync($pub), '"Stück" 0 0 1, keyless 1 0 0', "$name: a resync");
	delivers($pub, $sub, "$name: mended", %expected);
	$pub->sql('DROP EXTENSION replicate');
}

my ($pub, $sub) = unlike_pair(
	'lacking', '', 'ENCODING LATIN1', q{
	CREATE TABLE item (id int PRIMARY KEY, note text);
	INSERT INTO item SELECT g, CASE g WHEN 150 THEN '€' ELSE 'é' END FROM generate_series(1, 300) g;
	CREATE TABLE hashed (name text) PARTITION BY HASH (name);
	CREATE TABLE hashed_0 PARTITION OF hashed FOR VALUES WITH (MODULUS 1, REMAINDER 0)});
add_article($pub, 'item');
$pub->subscribe($sub);
stops_with(
	$pub,
	qr/row \{"id": 150\} of table public.item.*no equivalent/,
	'a lacking character in the first copy');
$pub->sql("UPDATE item SET note = 'euro' WHERE id = 150");
$pub->call('resume_subscription', 's');
delivers($pub, $sub, 'which goes on without it', item => 'item');

$pub->sql(
	"INSERT INTO item SELECT g, CASE g WHEN 450 THEN '€' ELSE 'é' END FROM generate_series(301, 600) g"
);
stops_with(
	$pub,
	qr/row \{"id": 450\} of table public.item.*no equivalent/,
	'a lacking character in the stream');
alter_article($pub, 'item', row_filter => "note !~ '€'");
$pub->call('resume_subscription', 's');
delivers($pub, $sub, 'a filter can withhold such rows', item => "item WHERE id <> 450");
alter_article($pub, 'item', row_filter => '');
stops_with(
	$pub,
	qr/row \{"id": 450\} of table public.item.*no equivalent/,
	'a lacking character in a comparison');
fails_with(
	$pub,
	article_call('add_article', 'hashed', target => 'flat'),
	qr/cannot merge the partitions/,
	qr/without target/,
	'text would hash to other partitions there');

done_testing();
